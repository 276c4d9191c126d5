"""End-to-end runs: what they learn, print and leave behind."""

import contextlib
import math
import os
import pty
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch.nn import functional as F
from wandb.proto.wandb_internal_pb2 import Record

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.verify.reference import Reference
from tests.helpers import CPU, SMALL, TRAIN, column, read_metrics, shell, small_job, small_run
from tests.models.helpers import context_for


@pytest.mark.slow
def test_the_headline_command_learns():
    result = shell(*TRAIN, "parallel=ep8_fsdp", "device=cpu", "train.steps=20")
    assert (result.returncode, result.stderr) == (0, "")
    (folder,) = Path("runs").iterdir()
    rows = read_metrics(folder)
    assert column(rows, "step") == [1, 10, 20]
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.1)
    assert rows[-1]["eval_loss"] < 3.3
    for text in ("along expert | 0 1 2 3 4 5 6 7 |", "269K active", "layers.{0-1}", "sample   ["):
        assert result.stdout.count(text) >= 1
    assert result.stdout.count("step 10/20") == 1
    assert result.stdout.endswith(f"folder   {folder.absolute()}\n")
    assert "\x1b" not in result.stdout


def test_a_runs_folder():
    rows = small_run("train.steps=7 train.log_every=3 eval.every=5")
    (folder,) = Path().iterdir()
    names = {"config.yaml", "train.log", "metrics.jsonl", "run.json", "checkpoints", ".lock"}
    assert {file.name for file in folder.iterdir()} == names
    assert [file.name for file in folder.glob("checkpoints/*")] == ["step-000007"]
    assert column(rows, "step") == [1, 3, 5, 6, 7]
    assert [row["step"] for row in rows if "eval_loss" in row] == [5, 7]
    assert column(rows, "tokens") == [step * 24 * 16 for step in (1, 3, 5, 6, 7)]
    assert set(rows[0]) >= {
        *("loss", "balance_loss", "z_loss", "grad_norm", "lr", "tokens_per_second"),
        *("peak_memory_bytes", "expert_imbalance", "dropped_fraction"),
    }
    assert "step 7/7" in (folder / "train.log").read_text()

    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert (config["parallel"]["world_size"], config["model"]["vocab_size"]) == (1, 256)
    Path("again.yaml").write_text(yaml.safe_dump(config))
    again = small_run("--config-dir . --config-name again train.steps=7 train.log_every=3")
    assert column(again, "loss")[-1] == rows[-1]["loss"]


def test_logged_losses_are_cross_entropy_on_the_documented_samples():
    ids = np.random.default_rng(0).integers(50, size=1000)
    np.save("ids.npy", ids)
    np.save("other.npy", ids[:200])
    settings = (
        "data=tokens data.path=ids.npy data.shuffle=false data.eval_fraction=0.1 model.init_std=0.3"
    )
    row = small_run(settings, "optimizer.lr=0 eval.every=1 eval.sets.other=other.npy")[0]
    model = Reference(small_job(settings).config, CPU).model

    def loss(tokens):
        rows = torch.from_numpy(tokens).unfold(0, 17, 16)
        logits = model(rows[:, :-1], context_for(rows[:, :-1]))
        return pytest.approx(F.cross_entropy(logits.mT, rows[:, 1:]).item(), abs=1e-5)

    assert row["loss"] == loss(ids[: 24 * 16 + 1])
    assert row["eval_loss"] == loss(ids[900:])
    assert row["eval_loss/other"] == loss(ids[:200])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_runs_follow_the_fp32_one(precision):
    exact = small_run("optimizer=sgd optimizer.lr=0.3")
    rows = small_run(f"optimizer=sgd optimizer.lr=0.3 precision={precision} parallel=ep2_fsdp")
    assert column(rows, "loss") == pytest.approx(column(exact, "loss"), abs=0.01)
    assert column(rows, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.03)
    assert rows[0].get("loss_scale") == (2**16 if precision == "fp16" else None)


@pytest.mark.slow
def test_fp16_overflow_lowers_the_scale_and_is_not_a_failure(capsys):
    rows = small_run(
        "precision=fp16 model.moe.z_loss_weight=1e3 train.steps=16 train.max_skipped_steps=1"
    )
    assert column(rows, "skipped")[:2] == [True, True]
    assert column(rows, "loss_scale")[:2] == [2**15, 2**14]
    assert "skipped" not in rows[-1]
    assert "fp16 gradients overflowed" in capsys.readouterr().out


def test_a_loss_that_stays_non_finite_stops_the_run(capsys):
    with pytest.raises(UserError, match="not finite for 2 steps in a row"):
        small_run("optimizer=sgd optimizer.lr=1e38 train.steps=20 train.max_skipped_steps=2")
    (folder,) = Path().iterdir()
    assert column(read_metrics(folder), "skipped")[-3:] == [None, True, True]
    assert "NaN" not in (folder / "metrics.jsonl").read_text()
    assert capsys.readouterr().out.count("skipped its update") == 2


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    controller, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*TRAIN, *SMALL], stdout=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(controller, 65536):
                shown += chunk
    assert process.returncode == 0
    assert re.search(r"━.*3/3.*loss \d.*tokens/s.*left", shown.decode())
    assert "step 2/3" not in shown.decode()


def wandb_records(file):
    """Yield the records of a .wandb file: a 7-byte header, then LevelDB log blocks of 32 KiB."""
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a complete record, or the last fragment of one
            yield Record.FromString(record)
            record = b""


@pytest.mark.slow
def test_wandb_gets_one_run_for_each_job():
    logger = "project=p", "entity=e", "tags=[a,b]", "name=n"
    sweep = "-m", "parallel=fsdp,ep2_fsdp", "run_dir=sweep"
    result = shell(*TRAIN, *SMALL, "logger=wandb", *(f"logger.{key}" for key in logger), *sweep)
    assert result.returncode == 0, result.stderr
    assert not Path("runs").exists()
    for job in ("parallel=fsdp", "parallel=ep2_fsdp"):
        (file,) = Path("sweep", job).rglob("*.wandb")
        records = list(wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        assert (run.project, run.entity, run.run_group, run.display_name) == (
            "p",
            "e",
            "sweep",
            f"n {job}",
        )
        assert list(run.tags) == ["a", "b"]
        items = [item for record in records for item in record.history.item]
        losses = [
            float(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)
        ]
        pictures = list(file.parent.rglob("expert_load*.png"))  # of the first and the last step
        assert [Image.open(picture).size for picture in pictures] == [(12 * 32, 2 * 32)] * 2
        assert losses == column(read_metrics(Path("sweep", job)), "loss")
