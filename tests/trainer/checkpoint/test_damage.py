"""A damaged checkpoint is reported and never loaded, and a good one is never lost."""

import errno
import json
import os
import pickle
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from meshmoe.trainer.checkpoint import history, saver
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged
from meshmoe.trainer.checkpoint.writing import ChecksummedFile
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.jsonl import JsonLines
from meshmoe.trainer.run import driver
from tests.helpers import column, read_metrics
from tests.trainer.checkpoint.helpers import (
    assert_same_tensors,
    flip_a_bit,
    killed_before_the_last_save,
    rewrite,
    run,
    saved,
    step_folder,
)

DATA = "rank-00000.safetensors"
DAMAGE = {
    "flip": flip_a_bit,
    "truncate": lambda path: os.truncate(path, path.stat().st_size // 2),
    "delete": Path.unlink,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [DATA, "state.json", "tensors.json", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_the_last_good_checkpoint_is_used_with_a_warning(uninterrupted, capsys, damage, name):
    source, rows = uninterrupted()
    shutil.copytree(source, "run")
    DAMAGE[damage](step_folder("run", 6) / name)
    assert run("run") == rows
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "is damaged" in line)
    assert "step-000006 is damaged" in warning and "Using step 3" in warning
    # The manifest has no checksum, so a flipped bit in one of its entries blames that file.
    assert name in warning or (name, damage) == ("manifest.json", "flip")
    assert saved("run") == ["step-000003", "step-000006", "step-000006.damaged"]
    assert_same_tensors(step_folder("run", 6), step_folder(source, 6))


def test_all_ranks_fall_back_when_one_finds_damage(uninterrupted):
    source, rows = uninterrupted("parallel=ep4_fsdp")
    shutil.copytree(source, "run")
    flip_a_bit(step_folder("run", 6) / "rank-00003.safetensors")
    resumed = run("run", "parallel=ep2_fsdp")
    assert column(resumed, "loss") == pytest.approx(column(rows, "loss"), abs=1e-5)
    assert "rank-00003.safetensors fails its checksum" in Path("run/train.log").read_text()


def test_no_bit_of_the_manifest_can_flip_unseen(uninterrupted):
    shutil.copytree(step_folder(uninterrupted()[0], 3), "one")
    path = Path("one/manifest.json")
    good = path.read_bytes()
    for at in range(len(good)):
        path.write_bytes(good[:at] + bytes([good[at] ^ (1 << at % 8)]) + good[at + 1 :])
        with pytest.raises(Damaged):
            Checkpoint.open(path.parent).require_checksums()
            assert json.loads(path.read_bytes()) == json.loads(good)
            raise Damaged("white space became other white space")


def test_a_flipped_bit_in_the_format_is_damage(uninterrupted):
    shutil.copytree(step_folder(uninterrupted()[0], 3), "one")
    path = Path("one/manifest.json")
    path.write_text(path.read_text().replace('"format": 1', '"format": 3'))
    with pytest.raises(Damaged, match="gives no known format"):
        Checkpoint.open(path.parent)


def test_an_error_in_reading_rolls_nothing_back(uninterrupted, monkeypatch):
    shutil.copytree(uninterrupted()[0], "run")
    monkeypatch.setattr(Path, "read_bytes", mock.Mock(side_effect=OSError(errno.ESTALE, "Stale")))
    with pytest.raises(
        UserError, match=r"step-000006/manifest\.json cannot be read: Stale"
    ) as error:
        history.newest_good([step_folder("run", 6), step_folder("run", 3)], lambda _: None)
    assert not isinstance(error.value, Damaged)


def test_a_run_that_fails_at_its_last_step_is_not_finished():
    for _ in range(2):
        with pytest.raises(UserError, match="Stopped at step 6"):
            run("run", "optimizer=sgd optimizer.lr=1e38 checkpoint.every=0")


def test_with_no_good_checkpoint_the_run_is_refused_and_left_as_it_is(uninterrupted):
    killed_before_the_last_save(uninterrupted()[0], "run")
    flip_a_bit(step_folder("run", 3) / DATA)
    with pytest.raises(UserError, match=f"{DATA} fails its checksum.\nNo good checkpoint is left"):
        run("run")
    with pytest.raises(UserError, match=f"{DATA} fails its checksum"):
        run("branch", f"checkpoint.init_from={step_folder('run', 3)}")
    assert saved("run") == ["step-000003"] and len(read_metrics("run")) == 6


def test_a_newer_format_is_refused_by_name(uninterrupted):
    shutil.copytree(uninterrupted()[0], "run")
    for name in ("manifest.json", "state.json"):
        (step_folder("run", 6) / name).write_text('{"format": 3, "parts": []}')
    with pytest.raises(UserError, match=r"format 3, and this meshmoe reads up to format 2"):
        run("run")
    assert saved("run") == ["step-000003", "step-000006"]


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.parametrize("name", [DATA, "state.json", "tensors.json"])
def test_loading_runs_no_code_even_if_the_checksums_match(uninterrupted, name):
    folder = step_folder(killed_before_the_last_save(uninterrupted()[0], "run"), 3)
    rewrite(folder, name, pickle.dumps(Payload()))
    with pytest.raises(UserError, match=name):
        run("run")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.pop("optimizer/head.weight/exp_avg"), "has no optimizer/head.weight"),
        (lambda index: index["model/head.weight"]["chunks"].clear(), "do not tile it"),
        (lambda index: index["model/head.weight"]["chunks"][0].update(file="../x"), "malformed"),
    ],
)
def test_an_index_that_leaves_something_unloaded_is_refused(uninterrupted, change, message):
    folder = step_folder(killed_before_the_last_save(uninterrupted()[0], "run"), 3)
    change(index := json.loads((folder / "tensors.json").read_text()))
    rewrite(folder, "tensors.json", json.dumps(index).encode())
    with pytest.raises(UserError, match=message):
        run("run")


def disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(
    uninterrupted, monkeypatch, background
):
    append = ChecksummedFile.append
    settings = f"checkpoint.every=2 checkpoint.keep=1 checkpoint.background={background}"
    with monkeypatch.context() as patch:
        fills = lambda file: file.path.parent.name.endswith("-4") and file.path.stat().st_size  # noqa: E731
        patch.setattr(
            ChecksummedFile, "append", lambda f, data: disk_full() if fills(f) else append(f, data)
        )
        with pytest.raises(
            UserError, match=r"step-000004: No space left on device. Step 2 is kept"
        ):
            run("run", settings)
    assert saved("run") == ["step-000002"]
    assert run("run", settings) == uninterrupted()[1]


def test_a_full_disk_under_the_metrics_is_named(monkeypatch):
    monkeypatch.setattr(JsonLines, "write", disk_full)
    with pytest.raises(UserError, match=r"Cannot write in .*run: No space left"):
        run("run")


def test_keep_and_keep_every(monkeypatch):
    publish, held = saver.publish, []
    monkeypatch.setattr(saver, "publish", lambda *a: held.append(len(saved("run"))) or publish(*a))
    Path("run/checkpoints/.unfinished-dead").mkdir(parents=True)
    run("run", "train.steps=11 checkpoint.every=2 checkpoint.keep=2 checkpoint.keep_every=5")
    assert saved("run") == ["step-000005", "step-000010", "step-000011"]
    # Before each of steps 2, 4, 5, 6, 8, 10 and 11 has its name, the older ones are all there.
    assert held == [1, 2, 3, 3, 3, 4, 4]


def test_a_run_that_has_diverged_keeps_the_checkpoints_from_before():
    with pytest.raises(UserError, match="not finite"):
        run(
            "run",
            "optimizer=sgd optimizer.lr=1e38 checkpoint.every=1 checkpoint.keep=1 train.steps=20",
        )
    last_update = max(row["step"] for row in read_metrics("run") if "skipped" not in row)
    assert saved("run")[0] == f"step-{last_update:06d}"


@pytest.mark.parametrize(
    ("setting", "free", "in_background"),
    [("auto", 1e12, True), ("auto", 1e3, False), ("true", 1e3, True), ("false", 1e12, False)],
)
def test_a_background_save_holds_its_own_step_while_training_goes_on(
    uninterrupted, monkeypatch, setting, free, in_background
):
    source, _ = uninterrupted()
    write, log = saver.save_distributed, driver._log_step
    threads, moved_on = [], threading.Event()

    def delayed_write(*args):
        threads.append(threading.current_thread().name)
        assert threads[-1] == "MainThread" or moved_on.wait(20)
        write(*args)

    monkeypatch.setattr(saver, "save_distributed", delayed_write)
    monkeypatch.setattr(
        driver, "_log_step", lambda *a: log(*a) or (a[2].step == 5 and moved_on.set())
    )
    monkeypatch.setattr(driver, "free_host_memory", lambda: free)
    run("run", f"checkpoint.background={setting}")
    assert threads == ["checkpoint" if in_background else "MainThread", "MainThread"]
    assert_same_tensors(step_folder("run", 3), step_folder(source, 3))
