"""Pipelines on real ranks: their gradients, their order of work and their buffers."""

import weakref
from typing import get_args
from unittest import mock

import pytest

from meshmoe.models.kernels.wgrad import DeferredWgrads
from meshmoe.trainer.config.stages import ScheduleName
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.pipeline.p2p import P2PCommunicator, P2PHandle
from tests.helpers import CPU, small_job
from tests.trainer.parallel.helpers import (
    ACCUMULATE,
    EP,
    HEAVY_LOSSES,
    PP,
    assert_matches_reference,
    train_and_report,
)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", get_args(ScheduleName))
def test_router_gradients_of_early_stages_do_not_depend_on_the_schedule(ranks, schedule):
    layout = f"{PP}=2 parallel.pipeline_schedule={schedule} train.micro_batch_size=6"
    model = "model.num_layers=4 model.tie_embeddings=true router=sigmoid_bias"
    assert_matches_reference(ranks, 2, f"{layout} {model} {HEAVY_LOSSES}")


ZERO_BUBBLE = f"{PP}=2 parallel.pipeline_schedule=zero_bubble {ACCUMULATE}"


@pytest.mark.slow
def test_deferred_wgrad_matches_1f1b_in_bf16(ranks):
    def losses(schedule):
        job = small_job("parallel.world_size=4 precision=bf16", ZERO_BUBBLE, schedule)
        return [step[0] for step in ranks(4, train_and_report, job)[0][0]]

    assert losses("") == pytest.approx(losses("parallel.pipeline_schedule=1f1b"), abs=1e-3)


@pytest.mark.slow
def test_an_idle_expert_rank_reduces_when_its_busy_peers_do(ranks):
    few = "model.moe.num_experts=2 model.moe.top_k=1 train.seq_length=2 train.global_batch_size=16"
    assert_matches_reference(ranks, 8, f"{ZERO_BUBBLE} {EP}=2 {few} train.micro_batch_size=1")


def order_of_work(job):
    """Return an F and a B for each pass through the first layer, and a W for deferred wgrad."""
    run, order, take = build(job, CPU), [], DeferredWgrads.take
    stage = run.stepper.model.stages[0]

    def record_forward(module, args, out):
        order.append("F")
        out.register_hook(lambda _: order.append("B"))

    def recording_take(deferred):
        waiting, finish = len(deferred._waiting), take(deferred)

        def record_and_finish():
            if waiting:
                order.append("W")
            finish()

        return record_and_finish

    next(iter(stage.module.layers.values())).register_forward_hook(record_forward)
    with mock.patch.object(DeferredWgrads, "take", recording_take):
        run.stepper.backward(run.batches(1))
    return "".join(order)


def test_each_schedule_has_its_own_order(ranks):
    def orders(schedule):
        job = small_job(f"{PP}=2 parallel.pipeline_schedule={schedule} train.micro_batch_size=6")
        return ranks(2, order_of_work, job)

    assert orders("gpipe") == ["FFFFBBBB"] * 2
    assert orders("1f1b") == ["FFBFBFBB", "FBFBFBFB"]
    last = orders("zero_bubble")[1]
    assert last.count("W") == 4 and last.startswith("FBFB")


def peak_buffers(job):
    """Count the send and receive buffers that are alive at the peak of a step, and after it.

    Every transfer blocks here, so a wrong order would hang.
    """
    run, alive, peak = build(job, CPU), weakref.WeakSet(), 0

    def blocking(begin):
        def transfer(links, tensor, peer):
            nonlocal peak
            alive.add(tensor.untyped_storage())
            peak = max(peak, len(alive))
            return P2PHandle(begin(links, tensor, peer).wait())

        return transfer

    with mock.patch.multiple(
        P2PCommunicator,
        send=blocking(P2PCommunicator.send),
        receive=blocking(P2PCommunicator.receive),
    ):
        run.stepper.backward(run.batches(1))
    return peak, len(alive)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", get_args(ScheduleName))
def test_buffers_do_not_grow_with_the_micro_batches(ranks, schedule):
    def buffers(count):
        layout = f"parallel=pp2_fsdp parallel.pipeline_schedule={schedule} model.num_layers=4"
        job = small_job(layout, f"train.micro_batch_size=1 train.global_batch_size={count}")
        return ranks(2, peak_buffers, job)

    few, many = buffers(8), buffers(16)
    assert [left for _, left in few + many] == [0] * 4
    if schedule == "gpipe":  # whose micro-batches are all in flight, each with its input or output
        assert all(16 <= peak <= 16 + 3 for peak, _ in many)
    else:
        assert few == many
