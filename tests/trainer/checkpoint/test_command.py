"""`meshmoe checkpoint inspect`, `split` and `merge`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from meshmoe.trainer.cli.checkpoint import main
from meshmoe.trainer.errors import UserError
from tests.helpers import column, words
from tests.trainer.checkpoint.helpers import (
    assert_same_tensors,
    flip_a_bit,
    run,
    step_folder,
    tensors,
)

EP4 = "parallel=ep4_fsdp"


def checkpoint(*command):
    assert main(words(*map(str, command))) == 0


@pytest.mark.slow
@pytest.mark.parametrize("sizes", ["", "--tp 2 --ep 3 --zero 5", "--tp 4", "--zero 40"])
def test_split_then_merge_gives_the_same_checkpoint(uninterrupted, sizes):
    source = step_folder(uninterrupted(EP4)[0], 3)
    checkpoint("split", source, "shards", sizes)
    checkpoint("merge shards merged")
    assert_same_tensors("merged", source)
    assert Path("merged/state.json").read_bytes() == (source / "state.json").read_bytes()


def test_a_shard_holds_its_ranks_part(uninterrupted):
    source, _ = uninterrupted(EP4)
    checkpoint("split", source, "shards --tp 2 --ep 3")
    unsharded, local = (
        tensors(step_folder(source, 6)),
        load_file("shards/zero0-ep1-tp1.safetensors"),
    )
    parts = {
        "model/layers.0.moe.experts.w_in": (slice(4, 8), slice(None), slice(8, 16)),
        "optimizer/layers.0.moe.experts.w_out/exp_avg": (slice(4, 8), slice(None), slice(8, 16)),
        "model/layers.0.attention.k_proj.weight": slice(8, 16),
        "model/layers.0.attention.o_proj.weight": (slice(None), slice(16, 32)),
        "model/head.weight": slice(128, 256),
        "model/layers.0.moe.router.weight": slice(None),
    }
    for name, part in parts.items():
        assert torch.equal(local[name], unsharded[name][part]), name


def test_shards_in_any_order_merge_to_a_checkpoint_that_resumes(uninterrupted):
    source, rows = uninterrupted(EP4)
    checkpoint("split", step_folder(source, 3), "shards --tp 2 --ep 2 --zero 2")
    with pytest.raises(UserError, match="Run `meshmoe checkpoint merge`"):
        run("run", "checkpoint.resume_from=shards")
    Path("shards/manifest.json").unlink()
    for name, path in zip("fcahdgbe", sorted(Path("shards").glob("zero*")), strict=True):
        path.rename(f"shards/{name}.safetensors")
    checkpoint("merge shards merged")
    resumed = run("run", "checkpoint.resume_from=merged")
    assert column(resumed, "loss") == pytest.approx(column(rows, "loss")[3:], abs=1e-5)


def test_merge_names_what_is_wrong_and_writes_nothing(uninterrupted):
    checkpoint("split", uninterrupted()[0], "shards --tp 2")
    last = Path("shards/zero0-ep0-tp1.safetensors")

    def refused(message):
        with pytest.raises(UserError, match=message):
            checkpoint("merge shards merged")
        assert [path.name for path in Path().iterdir()] == ["shards"]

    with safe_open(last, "pt") as file:
        metadata = file.metadata()
    local = {name: tensor.clone() for name, tensor in load_file(last).items()}
    assert json.loads(metadata["places"])["model/head.weight"]["tensor_rank"] == 1
    local["model/norm.weight"] += 1
    save_file(local, last, metadata)
    refused(f"is damaged: {last.name}")
    Path("shards/manifest.json").unlink()
    refused("model/norm.weight .* replicas differ")
    save_file(local, last)
    refused("is no shard")
    last.write_bytes(b"")
    refused("cannot be read as safetensors")
    last.unlink()
    refused(r"1 missing shard: \(data rank 0, tensor rank 1\)")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("split run out --ep 5", "--ep 5 does not divide the expert axis of .*, 12"),
        ("split run out --tp 8", "--tp 8 does not divide the heads axis of .*, 4"),
        ("split run out --zero 0", "--zero: takes an integer ≥ 1"),
        ("split run run", "run already exists"),
        ("split gone out", "gone is not a folder"),
        ("merge run/checkpoints/step-000003 out", "is a checkpoint already"),
        ("merge run out", "has no .safetensors files"),
        ("inspect .", "is no checkpoint"),
        ("shuffle run", "invalid choice"),
        ("", "required"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(uninterrupted, command, message):
    shutil.copytree(uninterrupted()[0], "run")
    with pytest.raises(UserError, match=message):
        checkpoint(command)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_inspect(uninterrupted, capsys):
    shutil.copytree(uninterrupted(EP4)[0], "run")
    checkpoint("inspect run")
    shown = capsys.readouterr().out
    for text in ("format 1", "6 of 6: 2,304 tokens", "x expert 4", "ok, all match", "step-000003"):
        assert text in shown
    flip_a_bit(step_folder("run", 6) / "rank-00002.safetensors")
    with pytest.raises(UserError, match=r"rank-00002\.safetensors fails its checksum"):
        checkpoint("inspect run")
    assert "1 FAILED" in capsys.readouterr().out
    checkpoint("split run shards")
    assert "Using step 3" in capsys.readouterr().err
