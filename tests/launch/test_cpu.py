"""The allocator's settings, and the division of cores among ranks."""

import os
import platform
import sys

import pytest

from meshmoe.launch.cpu import share_cores
from meshmoe.launch.rank import Rank
from tests.helpers import ROOT, shell

FAULTS = """
import resource
from meshmoe.launch.cpu import keep_freed_memory
keep_freed_memory()
bytes([1]) * 100_000_000
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytes([1]) * 100_000_000
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc's settings")
def test_freed_memory_is_reused_unless_the_user_has_tuned_the_allocator():
    by_default, tuned = (
        int(shell(sys.executable, "-c", FAULTS, cwd=ROOT, env=os.environ | more).stdout)
        for more in ({}, {"MALLOC_ARENA_MAX": "2"})
    )
    assert by_default < 10 < 40 < tuned  # 100 MB is 48 huge pages, or 24,000 small ones


def test_cores_are_divided_among_a_nodes_ranks(monkeypatch):
    monkeypatch.setattr("meshmoe.launch.cpu.usable_cores", lambda: 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert share_cores(Rank(0, 6, 0, 3)) == 5
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert share_cores(Rank(0, 6, 0, 3)) is None
