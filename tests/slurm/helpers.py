import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.helpers import ROOT, SMALL, shell, words

TWO_BY_TWO = "parallel=ep4_fsdp hydra.launcher.nodes=2"
LEAVE = "hydra.launcher.wait=false"

# Added to a copy's trainer/engine/loop.py. Each rank runs `plant` at the start of every step.
HOOK = """
import os, signal, sys
from pathlib import Path

RANK = int(os.environ.get("SLURM_PROCID", 0))
ATTEMPT = int(os.environ.get("SLURM_RESTART_COUNT", 0))
_lr = Run.lr

def _planted(run, step):
    {fault}
    return _lr(run, step)

Run.lr = _planted
"""


def slurm(*command):
    return subprocess.check_output(command, text=True, timeout=30)


def jobs(*filters):
    return slurm("squeue", "-h", "-r", "-o", "%i", *filters).split()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.25)


def ended(job, seconds=150):
    wait_until(lambda: job not in jobs(), seconds)
    return field(job, "JobState"), int(field(job, "Restarts"))


def checkout(fault="pass"):
    """A copy of the code as the working folder, as a user's checkout is. Returns its command."""
    for name in ("hydra_plugins", "meshmoe"):
        shutil.copytree(ROOT / name, name, dirs_exist_ok=True)
    shutil.copy(ROOT / "train.py", ".")
    with Path("meshmoe/trainer/engine/loop.py").open("a") as file:
        file.write(HOOK.format(fault=fault))
    return [sys.executable, "train.py", *SMALL]


def submit(train, *overrides):
    return shell(*train, "hydra/launcher=slurm", *words(*overrides), timeout=240)


def record(folder="run"):
    submitted = json.loads(Path(folder, "slurm.json").read_text())
    return submitted["job_id"], Path(submitted["log"])


def reached(step, folder="run"):
    rows = Path(folder, "metrics.jsonl")
    wait_until(lambda: rows.exists() and rows.read_text().count("\n") >= step)


def wandb_files(folder="run"):
    """The names that the attempts' files have, and the one that each should have."""
    identity = json.loads(Path(folder, "run.json").read_text())["wandb_id"]
    return [file.name for file in Path(folder).rglob("*.wandb")], f"run-{identity}.wandb"
