"""Simulates the schedules: none can deadlock, and their sends and receives do not stall."""

import graphlib
from collections import Counter, defaultdict, deque
from functools import partial
from typing import get_args

import pytest

from meshmoe.trainer.config.stages import ScheduleName, Stages
from meshmoe.trainer.parallel.mesh import link_colour
from meshmoe.trainer.parallel.pipeline.schedules import max_pending_receives, next_stage, program

SCHEDULES = get_args(ScheduleName)
OVERLAPPED = [f"{name}, overlapped" for name in SCHEDULES if name not in ("gpipe", "zbv")]
TRANSFER = 0.2  # the duration of a send, as a fraction of a forward pass
VIRTUAL_STAGES = {"gpipe": [1], "1f1b": [1], "zbv": [2], "dualpipev": [2]}


def plans(schedule):
    schedule, _, overlaps = schedule.partition(", ")
    for ranks in (2, 3, 4, 8):
        for virtual in VIRTUAL_STAGES.get(schedule, [1, 2, 3]):
            plan = Stages(schedule, ranks, (1,) * ranks * virtual, bool(overlaps))
            counts = ranks, 2 * ranks - 1, 2 * ranks, 2 * ranks + 2, 5 * ranks
            yield from ((plan, count) for count in counts if plan.takes(count))


def source_of(plan, action):
    """Return the rank from which this action takes its input, if any."""
    stage = next_stage(plan, {"F": "B", "B": "F", "W": "W"}[action[0]], action[1])
    return None if stage is None else plan.rank_of(stage)


def transfers(plan, count, rank):
    """Yield (peer, is a send, the action that consumes the tensor), in the rank's order."""
    for instruction in program(plan, count, rank):
        for kind, stage in instruction.actions:
            target = next_stage(plan, kind, stage)
            if instruction.receive:
                yield source_of(plan, instruction), False, (kind, stage)
            elif target is not None and plan.rank_of(target) != rank:
                yield plan.rank_of(target), True, (kind, target)


@pytest.mark.parametrize("schedule", [*SCHEDULES, *OVERLAPPED])
def test_no_deadlock_even_if_every_transfer_blocks_both_ranks(schedule):
    """The worst that NCCL can do, as while it connects, or under a device-wide synchronisation."""
    for plan, count in plans(schedule):
        left = [deque(transfers(plan, count, rank)) for rank in range(plan.ranks)]
        while any(left):
            before = sum(map(len, left))
            for rank, queue in enumerate(left):
                if queue and queue[0][1]:
                    peer, _, consumer = queue[0]
                    if left[peer] and left[peer][0] == (rank, False, consumer):
                        queue.popleft()
                        left[peer].popleft()
            assert sum(map(len, left)) < before, (plan, count)


@pytest.mark.parametrize("schedule", [*SCHEDULES, *OVERLAPPED])
def test_pending_receives_are_bounded_and_posted_in_time(schedule):
    for plan, count in plans(schedule):
        most = 0
        for rank in range(plan.ranks):
            waiting = []
            for instruction in program(plan, count, rank):
                if instruction.receive:
                    waiting.append(instruction[:2])
                    continue
                for action in instruction.actions:
                    if source_of(plan, action) not in (None, rank):
                        waiting.remove(action)
                most = max(most, len(waiting))
            assert not waiting
        assert most <= max_pending_receives(plan, count) <= most + plan.ranks + 1, (plan, count)


def makespan(plan, count, stream_of):
    """Simulate the duration of a step under NCCL's ordering.

    A transfer starts once both ranks have reached it, and the earlier transfers on its CUDA stream
    are over. `stream_of` maps the two ranks to a stream, or to None for a dedicated stream.
    """
    waits_for, cost = defaultdict(list), {}
    for rank in range(plan.ranks):
        latest, streams, seen = [], {}, Counter()
        for instruction in program(plan, count, rank):
            name = (*instruction[:3], seen[instruction])
            seen[instruction] += 1
            target, transfer = next_stage(plan, instruction.kind, instruction.stage), None
            if instruction.receive:
                transfer, ranks = name, (source_of(plan, instruction), rank)
            else:
                cost[name] = 2 if instruction.kind == "B" and not plan.splits_backward else 1
                waits_for[name] += [*latest, (instruction.kind, instruction.stage, True, name[-1])]
                latest = [name]
                if target is not None and plan.rank_of(target) != rank:
                    transfer, ranks = (
                        (instruction.kind, target, True, name[-1]),
                        (rank, plan.rank_of(target)),
                    )
            if transfer:
                stream = stream_of(*ranks) or transfer
                waits_for[transfer] += [*latest, *streams.get(stream, [])]
                cost[transfer], streams[stream] = TRANSFER, [transfer]
    ends = {}
    for name in graphlib.TopologicalSorter(waits_for).static_order():
        ends[name] = max(
            (ends[instruction] for instruction in waits_for[name]), default=0
        ) + cost.get(name, 0)
    return max(ends.values())


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_links_do_not_block_each_other_under_nccl(schedule):
    slower = []
    for plan, count in plans(schedule):
        if plan.ranks <= 4:
            ideal = makespan(plan, count, lambda *_: None)
            colours = partial(link_colour, ranks=plan.ranks)
            assert makespan(plan, count, colours) <= 1.02 * ideal, (plan, count)
            slower.append(makespan(plan, count, lambda *_: "shared") / ideal)
    assert max(slower) > 1.02
