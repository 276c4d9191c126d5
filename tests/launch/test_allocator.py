import os
import platform
import sys

import pytest

from tests.helpers import ROOT, shell

FAULTS = """
import resource
from meshmoe.launch.allocator import keep_freed_memory
keep_freed_memory()
bytes([1]) * 100_000_000
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytes([1]) * 100_000_000
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc's settings")
def test_freed_memory_is_used_again_unless_the_user_has_settings_of_their_own():
    ours, theirs = (
        int(shell(sys.executable, "-c", FAULTS, cwd=ROOT, env=os.environ | more).stdout)
        for more in ({}, {"MALLOC_ARENA_MAX": "2"})
    )
    assert ours < 10 < 40 < theirs  # 100 MB is 48 huge pages, or 24,000 small ones
