"""Copies of the code with a fault injected, and queries to the test cluster."""

import inspect
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from meshmoe.trainer.engine.loop import Run
from tests.helpers import ROOT, SMALL, shell, words

TWO_BY_TWO = "parallel=ep4_fsdp hydra.launcher.nodes=2"
NO_WAIT = "hydra.launcher.wait=false"

# Each rank calls this method at the start of every step. HOOK is appended to a copy of its file.
EVERY_STEP = Run.lr
HOOKED_FILE = Path(inspect.getfile(EVERY_STEP)).resolve().relative_to(ROOT)
HOOK = """
import os, signal, sys, time
from pathlib import Path

RANK = int(os.environ.get("SLURM_PROCID", 0))
ATTEMPT = int(os.environ.get("SLURM_RESTART_COUNT", 0))
_original = {method}

def _with_fault(run, step):
    {fault}
    return _original(run, step)

{method} = _with_fault
"""


def slurm(*command):
    return subprocess.check_output(command, text=True, timeout=30)


def jobs(*filters):
    return slurm("squeue", "-h", "-r", "-o", "%i", *filters).split()


def field(job, name):
    """Return one field of `scontrol show job`."""
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.25)


def ended(job, seconds=150):
    """Wait for the job to leave the queue. Return its state and how often it was requeued."""
    wait_until(lambda: job not in jobs(), seconds)
    return field(job, "JobState"), int(field(job, "Restarts"))


def checkout(fault="pass"):
    """Make the working directory a checkout that runs `fault` each step. Return its command."""
    for name in ("meshmoe", "conf", "launch", "models", "trainer", "hydra_plugins"):
        shutil.rmtree(name, ignore_errors=True)
        shutil.copytree(ROOT / name, name, symlinks=True)
    shutil.copy(ROOT / "train.py", ".")
    with HOOKED_FILE.open("a") as file:
        file.write(HOOK.format(fault=fault, method=EVERY_STEP.__qualname__))
    return [sys.executable, "train.py", *SMALL]


def submit(train, *overrides):
    return shell(*train, "hydra/launcher=slurm", *words(*overrides), timeout=240)


def record(folder="run"):
    """Return the id and the log of the job that was last submitted for a run."""
    submitted = json.loads(Path(folder, "slurm.json").read_text())
    return submitted["job_id"], Path(submitted["log"])


def reached(step, folder="run"):
    """Wait until the run has logged this step."""
    rows = Path(folder, "metrics.jsonl")
    wait_until(lambda: rows.exists() and rows.read_text().count("\n") >= step)


def wandb_files(folder="run"):
    """Return the names of the attempts' wandb files, and the name that each should have."""
    identity = json.loads(Path(folder, "run.json").read_text())["wandb_id"]
    return [file.name for file in Path(folder).rglob("*.wandb")], f"run-{identity}.wandb"
