"""What activation offloading moves, and when it prefetches."""

import gc
from unittest import mock

import pytest

from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.recompute import offload
from tests.helpers import CPU, small_job
from tests.trainer.parallel.recompute.helpers import ACTIVATION


def test_offload_moves_attentions_activations_and_no_weight(kept):
    (none, _), (left, moved) = kept(""), kept("recompute_plan=offload")
    # In each layer: the input, the fused QKV output, q and k, the output, and its scales.
    assert moved / ACTIVATION == pytest.approx(2 * (1 + 2 + 1.5 + 1), abs=1)
    assert left + moved == none


def fetches_and_backwards(job):
    run, events = build(job, CPU), []
    copy = offload.CopyStream.copy
    for number, block in run.stepper.model.stages[0].module.layers.items():
        note = lambda _, number=number: events.append(number)  # noqa: E731
        block.attention.o_proj.register_forward_hook(
            lambda module, args, out, note=note: args[0].register_hook(note) and None
        )
    with mock.patch.object(
        offload.CopyStream, "copy", lambda *a: events.append("copy") or copy(*a)
    ):
        run.stepper.backward(run.batches(1))
    gc.collect()
    return events, sum(type(one).__name__ == "_OffloadedStorage" for one in gc.get_objects())


def test_offload_fetches_one_module_ahead_and_keeps_nothing(ranks):
    job = small_job("recompute_plan=offload model.num_layers=3")
    events, left = ranks(1, fetches_and_backwards, job)[0]
    layer = ["copy"] * (events.count("copy") // 6)
    assert events == [*layer * 3, *layer * 2, "2", *layer, "1", "0"]
    assert layer and not left
