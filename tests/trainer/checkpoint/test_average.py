"""`meshmoe checkpoint average`, against means that are computed without our code."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import meshmoe
from meshmoe.trainer.checkpoint import average, storage
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.errors import UserError
from tests.helpers import PAIRS, column, small_run
from tests.trainer.checkpoint.helpers import flip_a_bit, rewrite, run, state, step_folder, tensors

FIXTURES = Path(__file__).parent


def averaged(*paths, out="mean"):
    return main(["checkpoint", "average", *map(str, paths), out])


def mean_of(weights):
    return {n: (sum(w[n].double() for w in weights) / len(weights)).float() for n in weights[0]}


def weights_of(folder, prefix="model/"):
    return {name: one for name, one in tensors(folder).items() if name.startswith(prefix)}


@pytest.fixture
def steps(uninterrupted):
    return [step_folder(uninterrupted()[0], step) for step in (3, 6)]


def test_the_mean_of_two_layouts_is_exact_and_is_read_in_blocks(uninterrupted, steps, monkeypatch):
    paths = [*steps, step_folder(uninterrupted("parallel=ep4_fsdp")[0], 3)]
    expected, sizes, load = mean_of(list(map(weights_of, paths))), [], storage.load_slices

    def recording(checkpoint, slices):
        sizes.extend(one.tensor.numel() for one in slices.values())
        load(checkpoint, slices)

    monkeypatch.setattr("meshmoe.trainer.pretrained.source.load_slices", recording)
    monkeypatch.setattr(average, "BLOCK_ELEMENTS", 900)  # less than one expert's gate and up
    monkeypatch.setattr(average, "FILE_BYTES", 40_000)
    assert averaged(*paths) == 0
    torch.testing.assert_close(tensors("mean"), expected, rtol=0, atol=0)
    assert any(name.endswith("router.bias") and one.any() for name, one in expected.items())
    assert max(sizes) <= 900 and len(list(Path("mean").glob("*.safetensors"))) > 2
    assert [one["step"] for one in state("mean")["average_of"]] == [3, 6, 3]


def test_an_average_exports_evaluates_generates_and_starts_a_run_but_does_not_resume(steps, capsys):
    assert averaged(steps[0], steps[1].parents[1]) == 0
    assert main(["checkpoint", "inspect", "mean"]) == 0
    assert f"{steps[1]}: step 6" in capsys.readouterr().out
    assert main(["checkpoint", "export", "mean", "exported"]) == 0
    tokens = torch.tensor([list(b"def main")])
    logits = [meshmoe.load_model(path).logits(tokens) for path in ("mean", "exported")]
    torch.testing.assert_close(*logits)
    assert main(["generate", "mean", "--prompt", "def"]) == 0
    assert main(["eval", "mean", "device=cpu", "--json", "scores.json"]) == 0
    scores = json.loads(Path("scores.json").read_text())
    rows = small_run("checkpoint.init_from=mean eval.at_start=true eval.batches=1")
    assert rows[0]["eval_loss"] == pytest.approx(scores["eval_loss"], abs=1e-5)
    assert column(rows, "step") == [0, 1, 2, 3]
    with pytest.raises(UserError, match=r"is an average.*checkpoint.init_from"):
        run("branch", "checkpoint.resume_from=mean train.steps=9")


def test_adapters_are_merged_before_the_mean(steps):
    base = shutil.copytree(steps[1], "base")  # or the run would pin a checkpoint that tests share
    lora = f"lora=all lora.rank=2 optimizer.lr=0.1 checkpoint.init_from={base}"
    small_run(lora, "run_dir=run train.steps=2 checkpoint.every=1 schedule=constant")
    paths = [step_folder("run", 1), step_folder("run", 2)]
    assert averaged(*paths) == 0
    merged = [meshmoe.load_model(path).state_dict() for path in paths]
    torch.testing.assert_close(meshmoe.load_model("mean").state_dict(), mean_of(merged))

    name = next(name for name in tensors(paths[0]) if name.endswith(".lora_a")).removesuffix(
        "lora_a"
    )
    factors, scale = list(map(weights_of, paths)), state(paths[0])["config"]["lora"]["alpha"] / 2
    updates = [one[name + "lora_b"] @ one[name + "lora_a"] * scale for one in factors]
    expected = tensors(steps[1])[name + "weight"] + sum(updates) / 2
    torch.testing.assert_close(tensors("mean")[name + "weight"], expected)
    assert not Path("mean/base.json").exists() and state("mean")["format"] == 1
    assert small_run("checkpoint.init_from=mean train.steps=1")


@pytest.mark.parametrize("lora", ["none", "all"])
def test_an_average_of_dpo_steps_is_scored_against_the_runs_reference(lora):
    rows = small_run(f"run_dir=run objective=dpo lora={lora} {PAIRS} train.steps=2 eval.every=2")
    assert averaged("run", "run") == 0
    assert main(["eval", "mean", "device=cpu", "--json", "scores.json"]) == 0
    loss = json.loads(Path("scores.json").read_text())["eval_loss"]
    assert loss == pytest.approx(rows[-1]["eval_loss"], abs=1e-5)
    assert loss != pytest.approx(math.log(2), abs=1e-3)  # the model against itself


def test_a_stored_checkpoint_is_its_own_mean():
    (stored, *_) = (path.parent for path in (FIXTURES / "format_1").rglob("manifest.json"))
    assert averaged(stored, stored) == 0
    torch.testing.assert_close(tensors("mean"), weights_of(stored), rtol=0, atol=0)


def edit_state(folder, change):
    change(values := state(folder))
    rewrite(folder, "state.json", json.dumps(values).encode())


def drop_a_bias(folder):
    index = json.loads(Path(folder, "tensors.json").read_text())
    del index["model/layers.0.moe.router.bias"]
    rewrite(folder, "tensors.json", json.dumps(index).encode())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: flip_a_bit(f / "rank-00000.safetensors"), "fails its checksum"),
        (lambda f: (f / "state.json").unlink(), "state.json is missing"),
        (lambda f: edit_state(f, lambda s: s["config"]["model"]["moe"].update(top_k=1)), "top_k"),
        (lambda f: rewrite(f, "tokenizer.json", b"{}"), "tokenizers"),
        (lambda f: edit_state(f, lambda s: s["config"].update(seed=7)), "(seed=7) began with"),
        (drop_a_bias, "router.bias: absent and (12,)"),
    ],
)
def test_a_damaged_or_different_input_is_refused(steps, spoil, message, capsys):
    shutil.copytree(steps[0].parents[1], "run")
    spoil(step_folder("run", 6))
    assert averaged(steps[0], "run") == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_branch_with_another_seed_is_averaged_with_its_origin(steps):
    run("branch", f"checkpoint.resume_from={steps[0]} seed=7 train.steps=4")
    assert averaged(steps[1], "branch") == 0


def test_a_forgotten_out_or_a_single_path_is_refused(steps, capsys):
    assert averaged(steps[0], steps[0], out=str(steps[1])) == 1
    assert averaged(steps[0].parents[1]) == 1
    errors = capsys.readouterr().err
    assert "already exists" in errors and "two or more PATHs" in errors
