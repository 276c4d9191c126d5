"""A resume continues the same run: its fixed keys cannot change."""

import json
import shutil
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest

import meshmoe
from meshmoe.models.config.fields import free
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.schema import by_key, key_types, resume_rules, to_plain
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.commands import train
from tests.helpers import SMALL, column, compose, read_metrics, small_run, words
from tests.trainer.checkpoint.helpers import rewrite, saved, state, step_folder
from tests.trainer.pretrained.helpers import save, trained

RELEASED = Path(__file__).with_name("released")


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


def test_every_key_has_a_rule_and_a_new_one_cannot_do_without():
    assert resume_rules().keys() == key_types().keys()

    @dataclass
    class Section:
        known: int = free(0)
        forgotten: int = 0

    with pytest.raises(TypeError, match=r"section\.forgotten"):
        resume_rules(make_dataclass("Run", [("section", Section)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "data.eval_fraction=0.2",
        "data.shuffle=false",
        "optimizer.lr=0.001",
        "schedule.warmup_steps=2",
        "train.seq_length=8",
        "train.global_batch_size=12",
        "train.freeze=[embed]",
        "model.moe.top_k=1",
        "checkpoint.init_from=other",
        "checkpoint.resume_from=other",
    ],
)
@pytest.mark.parametrize("steps", [3, 5])
def test_a_change_of_a_fixed_key_is_refused_with_the_way_to_branch(change, steps):
    small_run("run_dir=run")
    shutil.copytree("run", "other")
    before, key = files_of("run"), change.partition("=")[0]
    with pytest.raises(UserError, match=rf"(?s)\n  {key}: .*checkpoint\.resume_from=run$"):
        small_run(f"run_dir=run train.steps={steps}", change)
    assert files_of("run") == before
    if steps > 3 and not key.startswith("checkpoint"):
        assert column(small_run("checkpoint.resume_from=run train.steps=5", change), "step") == [
            4,
            5,
        ]


def test_another_model_is_not_resumed_under_the_first_ones_weights():
    shutil.copytree(save("llama", "first"), "second")
    trained("run", "model.path=first")
    trained("run", f"model.path={Path('first').absolute()} train.steps=4")
    for folder, more in (("run", ""), ("branch", "checkpoint.resume_from=run")):
        with pytest.raises(UserError, match=r'model\.path: ".*first" -> "second"'):
            trained(folder, "model.path=second train.steps=5", more)


def test_a_branch_that_holds_out_more_evaluates_on_nothing_that_was_trained_on():
    still = "eval.every=1 eval.batches=null optimizer.lr=0 data=tokens data.path=ids.npy"
    np.save("ids.npy", np.random.default_rng(0).integers(0, 50, 4000))
    first = small_run(still, "run_dir=run")[-1]["eval_loss"]
    branch = still, "run_dir=branch checkpoint.resume_from=run data.eval_fraction=0.5"
    for steps in (4, 5):
        assert small_run(*branch, f"train.steps={steps}")[-1]["eval_loss"] == first


def test_steps_already_trained_cannot_be_skipped():
    small_run("run_dir=run")
    with pytest.raises(UserError, match="steps 2 to 3 are learnt already"):
        small_run("run_dir=run train.steps=6 data.skip_steps=[[2,4]]")


@pytest.mark.slow
def test_a_sweep_at_another_rate_is_refused_and_ranks_nothing(capfd):
    sweep = ["train", "-m", *SMALL, "run_dir=sweep", "seed=1,2"]
    assert main([*sweep, "optimizer.lr=0.01"]) == 0
    for settings, line in {
        "optimizer.lr=0.02": "optimizer.lr: 0.01 -> 0.02",
        "": "optimizer.lr: 0.01 -> 0.003",
        "optimizer.lr=0.01 train.steps=2": "train.steps: 3 -> 2",
        "optimizer.lr=0.01 precision=bf16": 'precision: "fp32" -> "bf16"',
    }.items():
        capfd.readouterr()
        assert main([*sweep, *settings.split()]) == 1
        out, errors = capfd.readouterr()
        assert line in errors and "resume_from" in errors and not out


def test_a_branch_inherits_the_model_the_seed_and_for_the_same_optimizer_the_rate():
    small_run("run_dir=run seed=3 model.rope.theta=50 optimizer=sgd optimizer.lr=0.5")
    config = compose("checkpoint.resume_from=run")
    assert (config.seed, config.model.rope.theta, config.optimizer.lr) == (3, 50, 0.003)
    assert compose("checkpoint.resume_from=run optimizer=sgd").optimizer.lr == 0.5


@pytest.mark.slow
def test_the_way_to_branch_works_as_typed_beside_init_from():
    small_run("run_dir=first")
    command = "checkpoint.init_from=first run_dir=second"
    small_run(command)
    with pytest.raises(UserError) as refusal:
        small_run(command, "seed=1 train.steps=4")
    advice = str(refusal.value).rpartition(" add ")[2]
    assert column(small_run(command, "seed=1 train.steps=4 run_dir=third", advice), "step") == [4]


def test_a_key_that_the_command_leaves_out_keeps_the_runs_value(capsys):
    train(compose(*SMALL, "run_dir=run seed=3 optimizer=muon checkpoint.keep=7"))
    config = compose("run_dir=run")
    assert (config.seed, config.optimizer.kind, config.checkpoint.keep) == (3, "muon", 7)
    assert (config.train.steps, config.model.hidden_size) == (3, 32)
    assert "as in the checkpoint" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "later", "kept"),
    [
        ("checkpoint.keep_every=2", "", [2, 4, 6, 7, 8, 9]),
        ("checkpoint.keep_every=2", "checkpoint.keep_every=null checkpoint.keep=1", [2, 4, 9]),
        ("checkpoint.keep=null", "", range(1, 10)),
        ("checkpoint.keep=null", "checkpoint.keep=1", [1, 2, 3, 4, 9]),
        ("checkpoint.keep=6", "", range(4, 10)),
    ],
)
def test_permanent_checkpoints_survive_a_change_of_settings(first, later, kept):
    for more in (f"train.steps=4 {first}", f"train.steps=9 {later}"):
        train(compose(*SMALL, "run_dir=run checkpoint.every=1", more))
    assert saved("run") == [f"step-{step:06d}" for step in kept]


def test_a_fine_tune_of_the_last_release_resumes_with_the_defaults_that_it_had():
    """Never write this fixture again. Its rate, warm-up, length and balance loss were defaults."""
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    for _ in range(2):  # the second time, from a checkpoint of today's
        shutil.rmtree(step_folder("run", 4), ignore_errors=True)
        train(config := compose(expected["overrides"], "run_dir=run checkpoint.every=1"))
    for row, wanted in zip(read_metrics("run"), expected["rows"], strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)
    assert "warning" not in Path("run/train.log").read_text()
    other = Path(__file__).parents[1] / "data/prepare/format_2/chat"
    branch = f"run_dir=new checkpoint.resume_from={RELEASED}/run data.path={other}"
    assert compose(expected["overrides"], branch).data.too_long is None
    fixed = [key for key, rule in resume_rules().items() if rule == "fixed"]
    then = by_key(state(step_folder("run", 2))["config"], fixed)
    assert by_key(to_plain(config), then) == then


def planted_checkpoint(**model):
    """A checkpoint that names a class in its own folder, whose import leaves a trace."""
    small_run("run_dir=run")
    folder = shutil.copytree(step_folder("run", 3), "given")
    code = "import meshmoe, pathlib\npathlib.Path('ran').touch()\nclass Own(meshmoe.Router): ..."
    Path("given/inside.py").write_text(code)
    record = state(folder)
    record["config"]["model"] |= model
    if not model:
        record["config"]["model"]["moe"]["router"]["_target_"] = "given.inside.Own"
    rewrite(folder, "state.json", json.dumps(record).encode())
    shutil.rmtree(step_folder("run", 3))
    shutil.copytree(folder, step_folder("run", 3))


@pytest.mark.slow
def test_only_code_that_the_user_names_runs(capsys):
    planted_checkpoint()
    train_from = f"train {' '.join(SMALL)} train.steps=4"
    for command in (
        "generate given --prompt a",
        f"{train_from} checkpoint.init_from=given",
        f"{train_from} run_dir=run",
        "plan checkpoint.init_from=given",
        "checkpoint export given out",
    ):
        assert main(words(command)) == 1
        assert "given.inside.Own" in capsys.readouterr().err
    with pytest.raises(UserError, match="trust"):
        meshmoe.load_model("given")
    assert main(words(train_from, "checkpoint.resume_from=given")) == 0
    assert not Path("ran").exists()
    assert main(words("generate given --prompt a --trust given.inside.Own")) == 0
    named = "checkpoint.init_from=given model.moe.router._target_=given.inside.Own"
    assert main(words(train_from, named)) == 0 and Path("ran").exists()


@pytest.mark.slow
def test_a_checkpoints_text_stays_text_in_the_config_that_a_run_writes(monkeypatch, capsys):
    monkeypatch.setenv("SECRET", "hidden")
    text = r"a\${oc.env:SECRET} ${oc.env:SECRET}"
    planted_checkpoint(path=text)
    small_run("run_dir=new checkpoint.init_from=given")
    Path("mine").mkdir()
    shutil.copy("new/config.yaml", "mine/again.yaml")
    composed = App("train", words("--config-dir mine --config-name again")).composed()
    assert composed.model.path == text
    assert main(words("train checkpoint.init_from=given --cfg job -p model.path")) == 0
    assert "hidden" not in "".join(capsys.readouterr())
