"""Starts a two-node SLURM cluster for the session, and empties its queue after each test."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.slurm.helpers import jobs, slurm, wait_until

SCRIPT = Path(__file__).with_name("cluster.sh")


@pytest.fixture(scope="session", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        try:
            exports = subprocess.check_output([SCRIPT, "start", folder], text=True, timeout=90)
            os.environ.update(word.split("=", 1) for word in shlex.split(exports)[1:])
            yield
        finally:
            subprocess.run([SCRIPT, "stop", folder], timeout=120)


@pytest.fixture(autouse=True)
def an_empty_queue(in_a_scratch_folder):
    yield
    for log in Path().rglob("*.out"):  # pytest shows them for a test that has failed
        lines = log.read_text(errors="replace").splitlines()
        print(log, *[line for line in lines if not line.startswith("step ")][-60:], sep="\n")
    slurm("scancel", "--me")
    wait_until(lambda: not jobs(), 60)
