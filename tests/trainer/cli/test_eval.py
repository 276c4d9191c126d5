"""`meshmoe eval`, evaluation before the first step, and `eval.prompts`."""

import json
import math
from pathlib import Path

import lm_eval
import pytest
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.helpers import PAIRS, SMALL, column, compose, small_run
from tests.trainer.config.observers import TEXT
from tests.trainer.data.prepare.helpers import make_tokenizer, write_rows
from tests.trainer.pretrained.helpers import exported, load, meshmoe, random_model, trained

EVALUATED = f"{TEXT} eval.every=3 eval.batches=2"
QUESTIONS = ["the right to", "Permission is hereby granted, free of charge " * 9, "x"]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["use", "sell copies", "no warranty of any kind"],
        "doc_to_target": 1,
    },
    "word": {"output_type": "loglikelihood", "doc_to_target": " Software"},
    "text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
        "process_results": "!function scoring.checksum",
        "metric_list": [{"metric": "checksum", "aggregation": "mean", "higher_is_better": True}],
    },
}


def with_tokenizer(case):
    make_tokenizer("source")
    random_model(case, vocab_size=402).save_pretrained("source")
    return "model.path=source"


def scores(*arguments):
    assert meshmoe("eval", *arguments, "device=cpu --json scores.json") == 0
    return json.loads(Path("scores.json").read_text())


def write_tasks():
    Path("tasks").mkdir()
    data = str(Path(write_rows("rows.jsonl", [{"question": q} for q in QUESTIONS])).absolute())
    source = {"data_files": {"test": data}, "cache_dir": str(Path("cache").absolute())}
    shared = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, task in TASKS.items():
        settings = shared | {"task": name, "doc_to_text": "question"} | task
        lines = (f"{key}: {json.dumps(value)}\n" for key, value in settings.items())
        text = "".join(lines).replace('"!function scoring.checksum"', "!function scoring.checksum")
        Path(f"tasks/{name}.yaml").write_text(text)
    checksum = "def checksum(doc, texts):\n    return {'checksum': sum(texts[0].encode())}\n"
    Path("tasks/scoring.py").write_text(checksum)


def test_a_fine_tune_starts_with_the_sources_loss_and_eval_gives_the_last():
    rows = trained("run", with_tokenizer("mixtral"), EVALUATED, "lora=all optimizer.lr=0.01")
    assert column(rows, "step") == [0, 1, 2, 3]
    sizes = "precision=fp32 train.seq_length=16 train.global_batch_size=4 eval.batches=2"
    assert scores("source", TEXT, sizes)["eval_loss"] == pytest.approx(rows[0]["eval_loss"])
    assert scores("run")["eval_loss"] == pytest.approx(rows[-1]["eval_loss"])
    assert rows[-1]["eval_loss"] < rows[0]["eval_loss"] - 0.01


def test_dpos_scores_leave_out_the_rows_that_pad_a_batch(capsys):
    first = small_run(f"objective=dpo {PAIRS} eval.at_start=true eval.batches=null run_dir=run")[0]
    assert (first["eval_loss"], first["eval_reward_accuracy"]) == pytest.approx((math.log(2), 0.5))
    assert scores("run train.global_batch_size=7") == pytest.approx(scores("run"), abs=1e-6)
    assert meshmoe("eval run lora=all") != 0
    assert "saved with the run's own `lora`" in capsys.readouterr().err


def test_a_teachers_checkpoint_outlives_its_runs_progress_and_eval_keeps_to_it():
    small_run(TEXT, "run_dir=teacher train.steps=1 checkpoint.keep=1")
    small_run(EVALUATED, "objective=distill objective.teacher=teacher run_dir=run")
    before = scores("run")
    small_run(TEXT, "run_dir=teacher checkpoint.every=1 checkpoint.keep=1")
    kept = sorted(path.name for path in Path("teacher/checkpoints").glob("*/"))
    assert kept == ["step-000001", "step-000003"] and scores("run") == before
    Path("teacher/checkpoints/step-000001").rename("moved")
    config = compose(*SMALL, EVALUATED, "objective.teacher=moved run_dir=run")
    assert config.objective.kind == "distill"


@pytest.mark.slow
def test_eval_gives_a_dpo_runs_scores_in_another_layout():
    last = small_run(f"objective=dpo {PAIRS} data.eval_fraction=0.2 eval.every=3 run_dir=run")[-1]
    found = scores("run parallel=tp2_ep2_fsdp")
    for key in ("eval_loss", "eval_reward_margin", "eval_reward_accuracy"):
        assert found[key] == pytest.approx(last[key], abs=1e-5)


@pytest.mark.slow
def test_tasks_get_the_scores_that_lm_eval_gives_the_export():
    trained("run", with_tokenizer("qwen3_moe"), TEXT, "lora=all optimizer.lr=0.01")
    write_tasks()
    model = HFLM(str(exported("run")), device="cpu", dtype="float32")
    manager = TaskManager(include_path="tasks", include_defaults=False)
    expected = lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager)["results"]
    for layout in ("parallel=ep2_fsdp", "parallel=pp2_fsdp parallel.tensor_parallel_size=2"):
        found = scores("run --include-path tasks --tasks", ",".join(TASKS), layout)["tasks"]
        for task, metrics in expected.items():
            wanted = {k: one for k, one in metrics.items() if "," in k and "stderr" not in k}
            assert wanted and {k: found[task][k] for k in wanted} == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        "",
        pytest.param("parallel=ep2_fsdp", marks=pytest.mark.slow),
        pytest.param("parallel.ring_attention_size=2", marks=pytest.mark.slow),
    ],
)
def test_prompts_get_transformers_answers_in_the_log_and_the_report(layout):
    prompts = ["<b>Why", "Who_may_sell_it", "No"]
    settings = f"eval.prompts={json.dumps(prompts, separators=',:')} eval.max_new_tokens=5"
    rows = trained("run", with_tokenizer("gpt_oss"), EVALUATED, settings, layout)
    tokenizer = transformers.AutoTokenizer.from_pretrained("source")
    for row, model in ((rows[0], load("source")), (rows[-1], load(exported("run")))):
        for prompt in prompts:
            turns = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            new = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)
            assert row["answers"][prompt] == tokenizer.decode(new[0, len(ids) :])
    assert Path("run/train.log").read_text().count("<b>Why") >= 2
    assert meshmoe("report run --out report.html") == 0
    page = Path("report.html").read_text()
    assert "&lt;b&gt;Why" in page and "<b>Why" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("source --limit 3", "no effect without --tasks"),
        ("source data.eval_fraction=0", "nothing to evaluate on"),
        ("source run_dir=here", "run_dir has no effect"),
        ("source objective=dpo", "only a DPO run's checkpoint has"),
        ("source --json source", "is a folder"),
        ("source --json no/where.json", "is not a folder"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    with_tokenizer("llama")
    assert meshmoe("eval", arguments, TEXT) != 0
    assert message in capsys.readouterr().err
