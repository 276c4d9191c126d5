"""A pipeline's transfers: what they hold, and that no schedule can deadlock."""

import graphlib
import weakref
from collections import Counter, defaultdict, deque
from functools import partial
from typing import get_args
from unittest import mock

import pytest

from meshmoe.trainer.config.stages import ScheduleName, Stages
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.mesh import link_colour, link_colours
from meshmoe.trainer.parallel.pipeline.p2p import Links, Transfer
from meshmoe.trainer.parallel.pipeline.schedules import most_waiting, next_stage, program
from tests.helpers import CPU, small_job

SCHEDULES = get_args(ScheduleName)
TRANSFER = 0.2  # of a forward pass
OWN = {"gpipe": [1], "1f1b": [1], "zbv": [2], "dualpipev": [2]}


def plans(schedule):
    for ranks in (2, 3, 4, 8):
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


def makespan(plan, count, stream_of):
    """Play NCCL's rule: a transfer starts once both ranks have reached it, and once the transfers
    before it on its stream are over. `stream_of` takes the two ranks, and None is no limit."""
    waits_for, cost = defaultdict(list), {}
    for rank in range(plan.ranks):
        latest, streams, seen = [], {}, Counter()
        for one in program(plan, count, rank):
            name = (*one, seen[one])
            seen[one] += 1
            target, transfer = next_stage(plan, one.kind, one.stage), None
            if one.receive:
                transfer, ranks = name, (source_of(plan, one), rank)
            else:
                cost[name] = 2 if one.kind == "B" and not plan.splits_backward else 1
                waits_for[name] += [*latest, (one.kind, one.stage, True, name[-1])]
                latest = [name]
                if target is not None and plan.home(target) != rank:
                    transfer, ranks = (one.kind, target, True, name[-1]), (rank, plan.home(target))
            if transfer:
                stream = stream_of(*ranks) or transfer
                waits_for[transfer] += [*latest, *streams.get(stream, [])]
                cost[transfer], streams[stream] = TRANSFER, [transfer]
    ends = {}
    for name in graphlib.TopologicalSorter(waits_for).static_order():
        ends[name] = max((ends[one] for one in waits_for[name]), default=0) + cost.get(name, 0)
    return max(ends.values())


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_transfer_waits_for_another_links_on_a_gpu(schedule):
    slower = []
    for plan, count in plans(schedule):
        if plan.ranks <= 4:
            ideal = makespan(plan, count, lambda *_: None)
            colours = partial(link_colour, ranks=plan.ranks)
            assert makespan(plan, count, colours) <= 1.02 * ideal, (plan, count)
            slower.append(makespan(plan, count, lambda *_: "one stream") / ideal)
    assert max(slower) > 1.02


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8])
def test_a_ranks_links_each_have_a_group(size):
    for rank in range(size):
        peers = {(rank + 1) % size, (rank - 1) % size}
        links = [link for peer in peers for link in ((rank, peer), (peer, rank))]
        colours = {link_colour(*link, size) for link in links}
        assert len(colours) == len(links) and colours <= {*link_colours(size)}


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
