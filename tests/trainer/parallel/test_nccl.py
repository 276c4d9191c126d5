"""Each axis and dispatcher over NCCL, against one process on the CPU. One GPU is enough."""

import pytest

from tests.gpu_layouts import CASES, check
from tests.ranks import Ranks


@pytest.fixture(scope="module")
def gpus():
    """Four ranks on real GPUs, which they share if there are fewer."""
    pools = Ranks("cuda", real_gpus=True)
    yield pools
    pools.close()


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_layout_learns_what_the_cpu_learns(gpus, case, monkeypatch):
    monkeypatch.setattr("meshmoe.trainer.run.world_size.gpus_are_bound", lambda: True)
    check(gpus, 4, *CASES[case])
