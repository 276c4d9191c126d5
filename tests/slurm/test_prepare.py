"""`meshmoe prepare` as a job array on the two-node cluster."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from meshmoe.trainer.cli.prepare import main
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.sweep import prepare_task
from tests.helpers import ROOT, shell
from tests.slurm.helpers import field, jobs, slurm
from tests.trainer.data.prepare.helpers import contents, prepare, write_rows

FLAGS = "in.jsonl", "--part-size=1000", "--shard-tokens=500"
# Two tasks fill a node, so the third runs on the other.
LAUNCHER = (
    "--tokenizer=bytes",
    "--out=out",
    "hydra/launcher=slurm",
    "hydra.launcher.cpus_per_task=8",
)
ROWS = [{"text": f"This is row {n} of the input."} for n in range(150)]


def test_an_array_writes_the_bytes_of_one_process_and_a_failed_task_is_run_again(monkeypatch):
    write_rows("in.jsonl", [*ROWS[:75], {"text": ["bad"]}, *ROWS[75:]])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = shell(sys.executable, "-m", "meshmoe", "prepare", *FLAGS, *LAUNCHER, "--tasks=3")
    assert result.returncode == 1, result.stdout + result.stderr
    assert re.search(r"Task 1: in\.jsonl, line \d+ after .* has a list", result.stderr)
    assert "submits only task 1 again" in result.stderr and not Path("out/corpus.json").exists()
    array = re.search(r"submitted job (\d+): tasks 0-2 of 3", result.stdout)[1]
    assert {field(f"{array}_{n}", "BatchHost") for n in range(3)} == {"n1", "n2"}

    written = {path: path.stat().st_mtime_ns for path in Path("out").glob("*.tokens")}
    again = *FLAGS, *LAUNCHER, "--skip-bad"
    held = "hydra.launcher.wait=false", "+hydra.launcher.additional_parameters.hold=true"
    assert main([*again, "--tasks=3", *held]) == 0
    (job,) = jobs()
    with pytest.raises(UserError, match="are in the queue, with --tasks 3"):
        main([*again, "--tasks=2"])
    slurm("scontrol", "release", job)
    assert main([*again, "--tasks=3"]) == 0  # it waits for that job
    assert len(list(Path("runs").glob("*/*.out"))) == 4
    assert written == {path: path.stat().st_mtime_ns for path in written}
    prepare(*FLAGS, "--skip-bad", out="alone")
    assert contents("out") == contents("alone")


@pytest.mark.parametrize("progresses", [True, False])
def test_at_its_time_limit_a_task_requeues_itself_if_it_has_progressed(progresses, monkeypatch):
    def command():
        Path("out/.parts").mkdir(parents=True)
        Path("out/.parts", "00001.json" if progresses else "00002.json").touch()
        os.kill(os.getpid(), signal.SIGUSR2)

    requeued = []
    monkeypatch.setattr(prepare_task.queue, "requeue_current_job", lambda: requeued.append(True))
    monkeypatch.setattr(os, "_exit", sys.exit)
    numbers = signal.SIGCONT, signal.SIGTERM, signal.SIGUSR2
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        with pytest.raises(SystemExit) as exited:
            prepare_task.run_submitted(prepare_task.Submission(command, "out", range(1, 2)))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert (exited.value.code, requeued) == ((0, [True]) if progresses else (1, []))
