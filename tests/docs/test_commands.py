"""Runs each page's shell and Python blocks in order, in a copy of the checkout.

A command runs as it is written, except as `shortened` says: it must fit a CI machine with no GPU.
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.launch.test_launch import free_port

# Pages that go on from the files of the one before them.
TOGETHER = [
    ("docs/checkpoints.md", "docs/checkpoint-format.md", "docs/shards.md"),
    ("docs/prepare.md", "docs/data-format.md"),
]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
# These install, or start the cluster or the pretended GPUs, and other parts of CI do that.
RUN_ELSEWHERE = re.compile(r"pip install |\. \.venv/|eval .*cluster\.sh|python -m tests\.pretend")


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python|yaml)\n(.*?)^```", (ROOT / page).read_text())


def commands(block):
    lines = (re.sub(r"(^|\s+)#.*", "", line) for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not RUN_ELSEWHERE.match(line)]


def shortened(command):
    if command.startswith("make "):
        return f"{command} --dry-run"
    command = re.sub(r"^srun( --\S+)* ", "", command)
    command = command.replace("--nnodes 2", f"--nnodes 1 --master-port {free_port()}")
    command = command.replace("--rdzv-endpoint HOST", f"--rdzv-endpoint 127.0.0.1:{free_port()}")
    command = re.sub(r"--nproc-per-node 8(.*doctor)", r"--nproc-per-node 2\1", command)
    if "hydra/launcher=" in command:
        device = "" if "doctor" in command else " device=cuda"  # or it would ask a real SLURM
        return f"{command} hydra.launcher.dry_run=true{device}"
    if command.startswith("meshmoe plan model=") and "cluster=" not in command:
        return f"{command} cluster=h100"
    if re.search("optuna|lr_search", command):
        command += " hydra.sweeper.n_trials=2"
    # Later commands need those runs' checkpoints, and a profile its steps.
    if not re.search(r"train\.py |meshmoe train ", command) or "profile." in command:
        return command
    if re.search(r"runs/a\b|resume_from", command):
        return f"{command} train.seq_length=8"
    return f"{command} train.steps=2 train.tokens=null train.epochs=null eval.batches=1"


@pytest.fixture
def checkout():
    for name in ("train.py", "LICENSE", "Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    for name in ("docs", "conf", "examples"):
        shutil.copytree(ROOT / name, name)
    Path("tinyshakespeare.txt").write_text((ROOT / "LICENSE").read_text() * 600)
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(Path("cache").absolute()),
        "HF_HOME": os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface"),
        "NODE": "0",
        "FIRST_NODE": "127.0.0.1",
    }


def run(command, folder, environment):
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    result = subprocess.run(["bash", "-o", "pipefail", "-c", command], **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-2000:]}\n{result.stderr[-2000:]}"


ALONE = [(page,) for page in PAGES if blocks(page) and not any(page in one for one in TOGETHER)]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("pages", [*ALONE, *TOGETHER], ids=lambda pages: pages[0])
def test_the_pages_commands_work(pages, checkout):
    for language, block in (one for page in pages for one in blocks(page)):
        folder = "."
        if language == "yaml":
            path = Path(re.match(r"# ([\w/.]+)", block)[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
        elif language == "python":
            Path("example.py").write_text(block)
            run("python example.py", folder, checkout)
        for command in commands(block) if language == "sh" else []:
            if "CORPUS" in command:
                run(
                    "meshmoe prepare tinyshakespeare.txt --tokenizer bytes --out CORPUS",
                    ".",
                    checkout,
                )
            if command.startswith("cd "):
                folder = command.removeprefix("cd ")
            elif benchmark := re.match(r"python -m (benchmarks\S*)", command):
                importlib.import_module(benchmark[1])  # running it takes many minutes
            else:
                run(shortened(command), folder, checkout)
