"""The memory that context parallelism saves, and Ulysses' communication."""

import pytest

from benchmarks.axes import saved_bytes
from tests.helpers import CPU, small_job
from tests.trainer.parallel.helpers import RING, ULYSSES
from tests.trainer.parallel.trace import only, split_at_backward, trace_step


@pytest.mark.slow
@pytest.mark.parametrize("axis", [RING, ULYSSES])
def test_context_parallelism_shards_the_saved_activations(ranks, axis):
    long = "train.seq_length=4096 train.global_batch_size=1"
    (unsharded,) = ranks(1, saved_bytes, small_job(long), CPU)
    assert max(ranks(4, saved_bytes, small_job(long, f"{axis}=4"), CPU)) <= 0.35 * unsharded


def test_ulysses_runs_two_all_to_alls_a_layer(ranks):
    forward, _ = split_at_backward(ranks(2, trace_step, small_job(f"{ULYSSES}=2"))[0])
    assert len(only(forward, "alltoall_base")) == 2 * 2
