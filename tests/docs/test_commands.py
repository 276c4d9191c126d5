"""Runs each page's shell and Python blocks in order, in a copy of the checkout.

A command runs as it is written, except as `shortened` says: it must fit a CI machine with no GPU.
The README's `meshmoe ...` start an interpreter each, and meshmoe's other commands run in `warm`.
"""

import contextlib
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
from tests.warm import warm

# Pages that go on from the files of the one before them.
TOGETHER = [
    ("docs/checkpoints.md", "docs/checkpoint-format.md", "docs/shards.md"),
    ("docs/prepare.md", "docs/data-format.md"),
]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
# These install, or need a cluster, a bucket or pretended GPUs, which other parts of CI have.
RUN_ELSEWHERE = re.compile(
    r"pip install |\. \.venv/|eval .*cluster\.sh|python -m tests\.pretend"
    r"|kubectl |.*(s3://|--dataset )"
)
MESHMOE_ALONE = re.compile(r"(meshmoe|python train\.py) ([^|<>&;]*)")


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
    if "--nproc-per-node 8" in command:  # each of torchrun's ranks imports torch for itself
        command = command.replace("--nproc-per-node 8", "--nproc-per-node 2")
        command = command.replace("parallel=ep8_fsdp", "parallel=ep2_fsdp")
    if "hydra/launcher=" in command:
        device = (
            "" if re.search("doctor|prepare", command) else " device=cuda"
        )  # or it would ask a real SLURM
        return f"{command} hydra.launcher.dry_run=true{device}"
    if command.startswith("meshmoe plan model=") and "cluster=" not in command:
        return f"{command} cluster=h100"
    if command.startswith("meshmoe verify"):
        return f"{command} train.steps=2"
    if re.search("optuna|lr_search", command):
        command += " hydra.sweeper.n_trials=2"
    # Later commands need those runs' checkpoints, and a profile its steps.
    if not re.search(r"train\.py |meshmoe train ", command) or "profile." in command:
        return command
    if re.search(r"runs/a\b|resume_from", command):
        return f"{command} train.seq_length=8"
    steps = 1 if re.search(r"model\.path|init_from", command) else 2
    if "model.path" in command and "data=tokens" not in command:  # conversations need their length
        command += " train.seq_length=16"
    return f"{command} train.steps={steps} train.tokens=null train.epochs=null eval.batches=1"


@pytest.fixture
def checkout(monkeypatch, tmp_path_factory):
    for name in ("train.py", "LICENSE", "Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    for name in ("docs", "conf", "examples"):
        shutil.copytree(ROOT / name, name)
    Path("tinyshakespeare.txt").write_text((ROOT / "LICENSE").read_text() * 600)
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "cache"),  # the planner's traces
        "HF_HOME": os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface"),
        "NODE": "0",
        "FIRST_NODE": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def bash(command):
    return subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True)


def run(command, folder=".", cold=False):
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        if " doctor" in command:  # test_doctor.py runs its checks of torch.compile
            patch.setenv("CXX", "absent")
        if not cold and (match := MESHMOE_ALONE.fullmatch(command)):
            program = "" if match[1] == "meshmoe" else "train"
            result = bash(f"printf '%s\\n' {program} {match[2]}")  # for its quotes and globs
            if result.returncode == 0:
                result = warm(*result.stdout.splitlines())
        else:
            result = bash(command)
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
            run("python example.py")
        for command in commands(block) if language == "sh" else []:
            if "CORPUS" in command:
                run("meshmoe prepare tinyshakespeare.txt --tokenizer bytes --out CORPUS")
            if command.startswith("cd "):
                folder = command.removeprefix("cd ")
            elif benchmark := re.match(r"python -m (benchmarks\S*)", command):
                importlib.import_module(benchmark[1])  # running it takes many minutes
            else:
                cold = "README.md" in pages and command.startswith("meshmoe ")
                run(shortened(command), folder, cold)
