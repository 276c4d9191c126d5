"""A run that cannot go on saves, waits or fails loudly, and leaves nothing half done."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from meshmoe.trainer.errors import UserError
from tests.helpers import SMALL, TRAIN, read_metrics, shell, small_run, with_fault
from tests.launch.test_survival import ENDLESS, EP2, assert_saved_at_its_last_step, training
from tests.trainer.checkpoint.helpers import saved


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def steps_logged():
    metrics = Path("run/metrics.jsonl")
    return metrics.read_text().count("\n") if metrics.exists() else 0


def log_in():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup themselves
    os.login_tty(0)


@contextlib.contextmanager
def on_a_terminal(*command):
    """Run a command on a pseudo-terminal. Yield the process, and a function that hangs up."""
    ours, theirs = pty.openpty()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, preexec_fn=log_in, env=environment, **pipes) as process:
        os.close(theirs)
        try:
            wait_for(lambda: steps_logged() > 1)
            yield process, lambda: os.close(ours)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("layout", ["parallel=fsdp", EP2])
def test_a_closed_terminal_saves(layout):
    with on_a_terminal(*TRAIN, *SMALL, *ENDLESS, layout) as (process, close):
        close()
        assert process.wait(30) == 128 + signal.SIGHUP
    assert_saved_at_its_last_step()


def test_a_terminal_shows_a_bar_and_the_log_has_the_lines():
    ours, theirs = pty.openpty()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = *TRAIN, *SMALL, EP2, "run_dir=run", "checkpoint.every=2"
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **pipes) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # on Linux, the end of a terminal's output
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    assert process.returncode == 0
    assert b"3/3" in shown and b"saved" in shown and b"step 2/3" not in shown
    assert "step 2/3" in Path("run/train.log").read_text()


def test_under_nohup_the_run_goes_on():
    with on_a_terminal("nohup", *TRAIN, *SMALL, *ENDLESS, EP2) as (process, close):
        close()
        os.killpg(process.pid, signal.SIGHUP)
        steps = steps_logged()
        wait_for(lambda: steps_logged() > steps + 20)
        assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize("background", ["true", "false"])
def test_a_slow_disk_is_waited_for(background):
    module, env = with_fault("slow disk")
    settings = EP2, "run_dir=run", "parallel.timeout_seconds=2", "checkpoint.every=2"
    command = "train", *SMALL, *settings, f"checkpoint.background={background}"
    result = shell(sys.executable, *module, *command, env=env)
    assert result.returncode == 0, result.stderr
    assert "for storage, and goes on waiting" in result.stderr
    assert saved("run") == ["step-000002", "step-000003"]


def test_a_deleted_run_dir_saves_and_fails():
    with training(*ENDLESS, EP2) as parent:
        shutil.rmtree("run")
        _, errors = parent.communicate(timeout=30)
    assert parent.returncode == 1 and "metrics.jsonl was deleted or moved" in errors
    assert len(saved("run")) == 1


@pytest.mark.parametrize("settings", ["train.steps=3", "train.steps=1 eval.every=1"])
def test_a_run_that_ends_in_nan_fails_each_time(settings):
    for _ in range(2):
        with pytest.raises(UserError, match="not finite"):
            small_run("run_dir=run optimizer=sgd optimizer.lr=1e38", settings)
    assert read_metrics("run")[0]["loss"] > 0


def test_the_next_export_clears_what_a_killed_one_left():
    small_run("run_dir=run")
    module, env = with_fault("killed in an export")
    assert (
        shell(sys.executable, *module, "checkpoint", "export", "run", "a", env=env).returncode == -9
    )
    assert len(list(Path().glob(".unfinished*"))) == 1
    assert (
        shell(sys.executable, "-m", "meshmoe", "checkpoint", "export", "run", "b").returncode == 0
    )
    assert not list(Path().glob(".*")) and Path("b/model.safetensors").exists()


def test_a_dense_model_that_evaluates_has_not_diverged():
    assert small_run("model.moe.num_experts=0 eval.every=3")[-1]["eval_loss"] > 0
