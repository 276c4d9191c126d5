"""A pipeline's transfers: what they hold, and that no schedule can deadlock."""

import weakref
from collections import deque
from typing import get_args
from unittest import mock

import pytest

from tests.helpers import CPU, small_job
from trainer.build import build
from trainer.parallel.links import Links, Transfer
from trainer.schedules import most_waiting, next_stage, program
from trainer.stages import ScheduleName, Stages

SCHEDULES = get_args(ScheduleName)
OWN = {"gpipe": [1], "1f1b": [1], "zbv": [2], "dualpipev": [2]}


def plans(schedule):
    for ranks in (2, 3, 4, 8, 16):
        for own in OWN.get(schedule, [1, 2, 3]):
            plan = Stages(schedule, ranks, (1,) * ranks * own)
            counts = ranks, 2 * ranks - 1, 2 * ranks, 2 * ranks + 2, 5 * ranks
            yield from ((plan, count) for count in counts if plan.takes(count))


def source_of(plan, one):
    """The rank from which this pass takes its input, if any."""
    stage = next_stage(plan, {"F": "B", "B": "F", "W": "W"}[one.kind], one.stage)
    return None if stage is None else plan.home(stage)


def transfers(plan, count, rank):
    """In the rank's order: the peer, whether it is a send, and the pass that takes the tensor."""
    for one in program(plan, count, rank):
        target = next_stage(plan, one.kind, one.stage)
        if one.receive:
            yield source_of(plan, one), False, (one.kind, one.stage)
        elif target is not None and plan.home(target) != rank:
            yield plan.home(target), True, (one.kind, target)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_deadlock_even_if_every_transfer_blocks_both_ranks(schedule):
    """The worst that NCCL can do, as while it connects, or under a device-wide synchronisation."""
    for plan, count in plans(schedule):
        left = [deque(transfers(plan, count, rank)) for rank in range(plan.ranks)]
        while any(left):
            before = sum(map(len, left))
            for rank, own in enumerate(left):
                if own and own[0][1]:
                    peer, _, taker = own[0]
                    if left[peer] and left[peer][0] == (rank, False, taker):
                        own.popleft(), left[peer].popleft()
            assert sum(map(len, left)) < before, (plan, count)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_few_receives_wait_and_each_is_posted_before_its_pass(schedule):
    for plan, count in plans(schedule):
        most = 0
        for rank in range(plan.ranks):
            waiting = []
            for one in program(plan, count, rank):
                if one.receive:
                    waiting.append(one[:2])
                    continue
                if source_of(plan, one) not in (None, rank):
                    waiting.remove(one[:2])
                most = max(most, len(waiting))
            assert not waiting
        assert most <= most_waiting(plan, count) <= most + plan.ranks + 1, (plan, count)


def most_buffers(job):
    """Of the tensors sent and received in a step: the most alive at once, and those left over.

    Every transfer blocks here, so a wrong order would hang.
    """
    run, alive, most = build(job, CPU), weakref.WeakSet(), 0

    def blocking(begin):
        def transfer(links, tensor, peer):
            nonlocal most
            alive.add(tensor.untyped_storage())
            most = max(most, len(alive))
            return Transfer(begin(links, tensor, peer).wait())

        return transfer

    with mock.patch.multiple(Links, send=blocking(Links.send), receive=blocking(Links.receive)):
        run.stepper.backward(run.batches(1))
    return most, len(alive)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_buffers_do_not_grow_with_the_micro_batches(ranks, schedule):
    def buffers(count):
        layout = f"parallel=pp2_fsdp parallel.pipeline_schedule={schedule} model.num_layers=4"
        job = small_job(layout, f"train.micro_batch_size=1 train.global_batch_size={count}")
        return ranks(2, most_buffers, job)

    few, many = buffers(8), buffers(16)
    assert [left for _, left in few + many] == [0] * 4
    if schedule == "gpipe":  # whose micro-batches are all in flight, each with its input or output
        assert all(16 <= most <= 16 + 3 for most, _ in many)
    else:
        assert few == many
