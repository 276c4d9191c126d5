"""Ring attention's tiling and load balance."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from meshmoe.models.attention.mixer import Documents
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.context import ring
from tests.helpers import CPU, small_job
from tests.trainer.parallel.helpers import RING


def simulate_ring(length, ranks, window, documents, kernel):
    """Count how often each query meets each key over all ranks and steps, as `[B, S, S]`."""
    met = torch.zeros(2, length, length, dtype=torch.int64)
    positions = [ring.zigzag_positions(length, rank, ranks, "cpu") for rank in range(ranks)]
    for rank in range(ranks):
        plan = ring._Ring(SimpleNamespace(rank=rank, size=ranks), window, documents, kernel)
        for step in range(ranks):
            for (row, _, queries), (*_, keys), mask in ring._tiles(step, length // ranks, plan):
                queries, keys = positions[rank][queries], positions[rank - step][keys]
                seen = torch.ones(len(queries), len(keys), dtype=torch.int64)
                if mask.causal:
                    assert len(queries) == len(keys)
                    seen = seen.triu() if mask.flipped else seen.tril()
                if mask.window:
                    assert kernel == "flash"
                    seen = seen.triu(1 - mask.window)
                assert seen.any(1).all()
                # The forward pass starts a query's sum on the diagonal.
                assert met[row, queries].any() != (mask.causal and not mask.flipped)
                met[row, queries[:, None], keys] += seen
    return met


@pytest.mark.parametrize("kernel", ["torch", "flash"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("packed", [False, True])
def test_the_rings_tiles_cover_each_visible_pair_once(packed, ranks, kernel):
    starts = torch.zeros(2, 24, dtype=torch.bool)
    starts[0, [1, 14]] = starts[1, [5, 6, 23]] = packed
    document, distance = starts.cumsum(1), torch.arange(24)[:, None] - torch.arange(24)
    for window in [None, 1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 19, 23, 24]:
        documents = Documents(starts) if packed else None
        visible = (
            (distance >= 0)
            & (distance < (window or 24))
            & (document[..., None] == document[:, None])
        )
        met = simulate_ring(24, ranks, window, documents, kernel)
        assert torch.equal(met, visible.long()), window


def attended_blocks(job):
    """Return the number of keys, and of scored query-key pairs, for each kernel call."""
    run, seen, attend = build(job, CPU), [], ring.block_attention

    def recording(q, k, v, mask, kernel):
        pairs = q.shape[2] * k.shape[2]
        seen.append((k.shape[2], pairs // 2 if mask.causal else pairs))
        return attend(q, k, v, mask, kernel)

    with mock.patch.object(ring, "block_attention", recording):
        run.stepper.backward(run.batches(1))
    return seen


def test_ring_ranks_do_equal_work_on_one_block_at_a_time(ranks):
    for visits in ranks(4, attended_blocks, small_job(f"{RING}=4 model.num_layers=1")):
        keys, pairs = zip(*visits, strict=True)
        assert max(keys) == 16 // 4 and pairs == (16 * 16 // 2 // 4 // 4,) * 4
