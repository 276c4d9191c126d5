"""wandb and TensorBoard get the rows, and cannot hold up or end a run."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from meshmoe.trainer.metrics.loggers import process
from meshmoe.trainer.metrics.loggers.process import LoggerProcess, RunInfo
from tests.helpers import SMALL, column, read_metrics, shell, small_run
from tests.trainer.cli.test_train import wandb_records


def test_tensorboard_shows_each_step_once_after_a_resume():
    settings = "logger=tensorboard run_dir=run checkpoint.every=2 train.steps=4"
    small_run(settings)
    Path("run/checkpoints/step-000004").rename("lost")
    small_run(settings, "data.skip_steps=[[3,3]]")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    losses = [event.value for event in events.Scalars("loss")]
    assert losses == pytest.approx(column(read_metrics("run"), "loss"))
    assert events.Images("expert_load")[-1].width == 12 * 32


def wandb_losses(run_id):
    """Return the losses as the server would keep them, the first for each step, and the tags."""
    losses, tags = {}, set()
    for file in sorted(Path("run/wandb").glob(f"offline-run-*/run-{run_id}.wandb")):
        for record in wandb_records(file):
            tags |= {*record.run.tags}
            row = {
                "/".join(one.nested_key) or one.key: one.value_json for one in record.history.item
            }
            if row:
                losses.setdefault(int(row["step"]), float(row["loss"]))
    return [losses[step] for step in sorted(losses)], tags


@pytest.mark.slow
def test_wandb_keeps_its_run_after_a_crash_and_starts_another_after_a_rollback():
    def from_step_two(*changes):
        for later in Path("run/checkpoints").glob("step-00000[45]"):
            shutil.rmtree(later)
        rows = small_run("logger=wandb run_dir=run checkpoint.every=2 train.steps=4", *changes)
        return json.loads(Path("run/run.json").read_text())["wandb_id"], column(rows, "loss")

    first, abandoned = from_step_two()
    second, losses = from_step_two("train.steps=5")
    assert from_step_two("train.steps=5") == (second, losses)
    assert second != first and losses != abandoned
    assert wandb_losses(first) == (pytest.approx(abandoned), {"abandoned"})
    assert wandb_losses(second) == (pytest.approx(losses), set())


@pytest.mark.slow
def test_answers_and_the_first_evaluation_reach_both_loggers():
    settings = "eval.every=3 eval.batches=1 eval.at_start=true eval.prompts=[Whither]"
    small_run("logger=tensorboard run_dir=board", settings)
    events = EventAccumulator("board/tensorboard").Reload()
    assert [event.step for event in events.Scalars("eval_loss")] == [0, 3]
    (tag,) = events.Tags()["tensors"]
    assert b"Whither" in events.Tensors(tag)[-1].tensor_proto.string_val[0]
    rows = small_run("logger=wandb run_dir=run", settings)
    files = Path("run/wandb").glob("offline-run-*/files/media/table/answers*")
    tables = [json.loads(file.read_text())["data"] for file in files]
    answers = [row[-2:] for table in tables for row in table]
    assert ["Whither", rows[-1]["answers"]["Whither"]] in answers


def test_a_logger_that_cannot_start_is_a_warning(capsys):
    Path("run").mkdir()
    Path("run/tensorboard").touch()
    assert len(small_run("logger=tensorboard run_dir=run")) == 3
    assert "warning: tensorboard gets no more of this run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGSTOP, "did not finish within 1 s"), (signal.SIGKILL, "died")]
)
def test_a_logger_that_hangs_or_dies_holds_nothing_up(number, cause, monkeypatch):
    monkeypatch.setattr(process, "_FINISH_SECONDS", 1)
    said = []
    logger = LoggerProcess(
        RunInfo({"logger": {"kind": "tensorboard"}}, ".", 0, "id", True), said.append
    )
    wait_for_an_event_file()
    os.kill(logger._process.pid, number)
    started = time.monotonic()
    for step in range(20_000):  # far more than a pipe holds
        logger.write({"step": step, "loss": 1.0})
    logger.close(failed=False)
    assert time.monotonic() - started < 3
    assert len(said) == 1 and cause in said[0]
    assert not logger._process.is_alive()


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_once():
    Path("script.py").write_text(
        "import meshmoe\n"
        "print('started')\n"
        f"meshmoe.train(meshmoe.compose(*{SMALL}, 'logger=tensorboard', 'run_dir=run'))\n"
    )
    result = shell(sys.executable, "script.py")
    assert result.returncode == 0 and "warning" not in result.stdout, result.stderr
    assert (result.stdout + result.stderr).count("started") == 1
    assert len(EventAccumulator("run/tensorboard").Reload().Scalars("loss")) == 3


# The logger is opened in a daemonic multiprocessing child, which never closes it.
NEVER_CLOSED = """
import multiprocessing, os
from meshmoe.trainer.metrics.loggers.process import LoggerProcess, RunInfo

def rank(stdin):
    LoggerProcess(RunInfo({"logger": {"kind": "tensorboard"}}, ".", 0, "id", True), print)
    print(os.getpid(), flush=True)
    os.read(stdin, 1)

child = multiprocessing.get_context("fork").Process(target=rank, args=[os.dup(0)], daemon=True)
child.start()
child.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["returns", "is killed"])
def test_a_logger_does_not_outlive_its_rank(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEVER_CLOSED], **pipes) as script:
        rank = psutil.Process(int(script.stdout.readline()))
        wait_for_an_event_file()
        children = rank.children(recursive=True)
        if ending == "is killed":
            rank.kill()
        script.stdin.close()
        assert script.wait(20) == 0
    deadline = time.monotonic() + 20
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert children and not any(map(is_running, children))


def is_running(child):
    with contextlib.suppress(psutil.NoSuchProcess):
        return child.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_an_event_file():
    deadline = time.monotonic() + 100
    while not any(file.stat().st_size for file in Path().glob("tensorboard/*")):
        assert time.monotonic() < deadline, "the logger did not start"
        time.sleep(0.05)


@contextlib.contextmanager
def a_server(answers):
    if not answers:
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            yield closed.getsockname()[1]
        return
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(("answers", "cause"), [(True, "API key"), (False, "cannot be reached")])
def test_wandb_with_no_key_or_no_network_logs_offline(answers, cause, monkeypatch, capsys):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    with a_server(answers) as port:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("HOME", str(Path.cwd()))
        monkeypatch.setenv("no_proxy", "*")
        assert len(small_run("logger=wandb run_dir=run")) == 3
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "warning" in line]
    assert "wandb logs offline" in warning and cause in warning
    assert len(list(Path("run/wandb").glob("offline-run-*/*.wandb"))) == 1
