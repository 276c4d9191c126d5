"""Pipeline schedules: the order in which each rank computes, sends and receives.

A schedule is a sequence of three kinds of action. F is a forward pass and B a backward pass. In the
zero-bubble schedules B computes only the gradient of the input (dgrad), and W computes the deferred
gradients of the weights (wgrad). Nothing waits for a W, so it can fill the pipeline bubble.

    gpipe               all forwards, then all backwards (Huang et al., 2019)
    1f1b                a warm-up, then one forward and one backward in turn
                        (PipeDream-Flush; Narayanan et al., 2021)
    interleaved_1f1b    1F1B with several virtual stages a rank (Narayanan et al., 2021,
                        arXiv 2104.04473)
    zero_bubble         the same, with deferred wgrad (Qi et al., 2024, arXiv 2401.10241)
    zbv                 zero bubble, with two stages a rank in a V (the same authors' ZB-V)
    dualpipev           the V-shaped form of DualPipe (DeepSeek-AI, 2024)

A stage always takes its micro-batches in order, so an action needs no micro-batch number.

`compute_order` gives one rank's actions, in the same order as `torch.distributed.pipelining`.
`program` adds the receives, and is what the runtime executes. The planner reads these schedules
too, so this module does not import torch.
"""

import functools
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from meshmoe.trainer.config.stages import Stages

Kind = Literal["F", "B", "W"]
KINDS: tuple[Kind, ...] = "F", "B", "W"

# A kind and a virtual stage, which is the stage's index among those of its rank.
Action = tuple[Kind, int]
F0: Action = "F", 0
F1: Action = "F", 1
B0: Action = "B", 0
B1: Action = "B", 1
W0: Action = "W", 0
W1: Action = "W", 1


class Instruction(NamedTuple):
    """An action on a global stage's next micro-batch. An F or B ends by sending its result."""

    kind: Kind
    stage: int
    receive: bool = False  # do not compute, but post the receive for that action's input


def compute_order(stages: Stages, micro_batches: int, rank: int) -> Iterator[Action]:
    """Yield the actions of one pipeline rank in one step."""
    if stages.schedule == "gpipe":
        return iter([F0] * micro_batches + [B0] * micro_batches)
    if stages.schedule == "1f1b":
        return _one_f_one_b(stages.ranks, micro_batches, rank)
    if stages.schedule == "zbv":
        return _zbv(stages.ranks, micro_batches, rank)
    if stages.schedule == "dualpipev":
        return _dualpipev(stages.ranks, micro_batches, rank)
    return _interleaved(stages, micro_batches, rank)


def _one_f_one_b(ranks: int, micro_batches: int, rank: int) -> Iterator[Action]:
    warmup = min(micro_batches, ranks - rank)
    return iter([F0] * warmup + [B0, F0] * (micro_batches - warmup) + [B0] * warmup)


def _interleaved(stages: Stages, micro_batches: int, rank: int) -> Iterator[Action]:
    """Yield interleaved 1F1B, or zero bubble if the schedule defers wgrad.

    A rank runs a round of micro-batches on one virtual stage, and then moves to the next. The
    forwards go up through the stages and the backwards go down, `warmup` steps behind.
    """
    ranks, defers_wgrad = stages.ranks, stages.splits_backward
    virtual_stages = len(stages.layer_counts) // ranks
    round_size = micro_batches // max(1, micro_batches // ranks)
    forwards = virtual_stages * micro_batches
    warmup_per_later_rank = 1 if defers_wgrad else 2
    warmup = (virtual_stages - 1) * round_size + warmup_per_later_rank * (ranks - 1 - rank)
    warmup = min(warmup, forwards)
    wgrad_delay = warmup + rank
    last = virtual_stages - 1
    for step in range(forwards + wgrad_delay):
        if step < forwards:
            yield "F", step // round_size % virtual_stages
        if 0 <= step - warmup < forwards:
            yield "B", last - (step - warmup) // round_size % virtual_stages
        if defers_wgrad and step >= wgrad_delay:
            yield "W", last - (step - wgrad_delay) // round_size % virtual_stages


def _zbv(ranks: int, micro_batches: int, rank: int) -> Iterator[Action]:
    """Yield ZB-V. Virtual stage 0 is on the way down the V, and stage 1 on the way back."""
    # Plan for enough micro-batches to fill the V, and then drop those that do not exist.
    planned = max(micro_batches, 2 * ranks - 1)
    to_bottom = ranks - rank
    warmup_forwards = 2 * to_bottom - 1 + rank  # of stage 0
    warmup = [F0] * (2 * to_bottom - 1) + [F1, F0] * rank + [F1, B1, W1] * to_bottom
    steady = [F0, B0, W0, F1, B1, W1] * (planned - warmup_forwards)
    steady += [B0, W0, F1, B1, W1] * (warmup_forwards - ranks)
    cooldown = [B0, B1] * rank + [B0, W0] * to_bottom + [W1] * rank + [W0] * rank

    done = dict.fromkeys([F0, F1, B0, B1, W0, W1], 0)
    for action in warmup + steady + cooldown:
        done[action] += 1
        if done[action] <= micro_batches:
            yield action


def _dualpipev(ranks: int, micro_batches: int, rank: int) -> Iterator[Action]:
    """Yield DualPipeV, in its eight phases. It defers wgrad only while filling and draining."""
    below, up_to_here = ranks - rank - 1, rank + 1

    # Phases 1 to 3 fill the V.
    yield from [F0, F0] * below
    yield from [F0, F1] * up_to_here
    yield from [B1, W1, F1] * below
    # Phase 4 is the steady state, and phase 5 runs the last forwards.
    yield from [F0, B1, W1, F1, B0, W0] * (micro_batches - 2 * ranks + up_to_here)
    yield from [B1, W1, F1, B0, W0] * below
    # Phase 6 runs only backwards, and defers the wgrads of its second half.
    deferred: deque[Action] = deque()
    for index, (backward, wgrad) in enumerate([(B1, W1), (B0, W0)] * up_to_here):
        yield backward
        if index < up_to_here:
            yield wgrad
        else:
            deferred.append(wgrad)
    # Phase 7 runs the oldest deferred wgrad before each backward, and phase 8 runs the rest.
    for _ in range(below):
        yield deferred.popleft()
        yield B0
        deferred.append(W0)
    yield from deferred


def next_stage(stages: Stages, kind: Kind, stage: int) -> int | None:
    """Return the stage that consumes this action's result, or None if no other stage does."""
    if kind == "W":
        return None
    target = stage + 1 if kind == "F" else stage - 1
    return target if 0 <= target < len(stages.layer_counts) else None


@functools.lru_cache(maxsize=256)
def in_dependency_order(stages: Stages, micro_batches: int) -> list[tuple[int, int, int, int]]:
    """Sort all ranks' actions topologically, so that one pass over them can simulate the step.

    Each entry is `(rank, stage, kind, source)`. `kind` indexes `KINDS`. `source` is the position in
    this list, counted from 1, of the other stage's action that provides the input, or 0 if none.
    """
    num_stages = len(stages.layer_counts)
    queues = []
    for rank in range(stages.ranks):
        local_stages = list(stages.held_by(rank))
        actions = compute_order(stages, micro_batches, rank)
        queues.append(deque((local_stages[index], KINDS.index(kind)) for kind, index in actions))

    # positions[stage][kind][m] is where that action on micro-batch m stands in the order.
    positions: list[list[list[int]]] = [[[] for _ in KINDS] for _ in range(num_stages)]
    # The same lists, for the stage that provides each action's input.
    producers: dict[tuple[int, int], list[int]] = {}
    for stage in range(num_stages):
        for kind, name in enumerate(KINDS):
            if (consumer := next_stage(stages, name, stage)) is not None:
                producers[consumer, kind] = positions[stage][kind]

    order: list[tuple[int, int, int, int]] = []
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                stage, kind = queue[0]
                micro_batch = len(positions[stage][kind])
                produced = producers.get(queue[0])
                if produced is not None and len(produced) <= micro_batch:
                    break  # this rank has to wait for another
                queue.popleft()
                order.append((rank, stage, kind, produced[micro_batch] if produced else 0))
                positions[stage][kind].append(len(order))
    return order


def program(stages: Stages, micro_batches: int, rank: int) -> list[Instruction]:
    """Return one rank's instructions for a step: its actions, with its receives between them.

    All ranks' actions are put in one global order, by the time at which each would finish if all
    stages were equally fast. A receive takes the position of its send in that order. So it is
    posted shortly before its data arrives, and the ranks cannot deadlock even if every send and
    receive blocks, as NCCL's may.
    """
    durations = {"F": 1, "B": 1 if stages.splits_backward else 2, "W": 1}
    end_times = [0]  # by position in the dependency order
    clocks = [0] * stages.ranks
    timeline = []
    for owner, stage, kind, source in in_dependency_order(stages, micro_batches):
        clocks[owner] = max(clocks[owner], end_times[source]) + durations[KINDS[kind]]
        end_times.append(clocks[owner])
        timeline.append((clocks[owner], owner, Instruction(KINDS[kind], stage)))

    instructions = []
    for _, owner, action in sorted(timeline):
        target = next_stage(stages, action.kind, action.stage)
        if owner == rank:
            instructions.append(action)
        elif target is not None and stages.rank_of(target) == rank:
            instructions.append(Instruction(action.kind, target, receive=True))
    return instructions


def max_pending_receives(stages: Stages, micro_batches: int) -> int:
    """Return a bound on the receive buffers that a rank's `program` holds for future actions."""
    ranks = stages.ranks
    if ranks == 1:
        return 0
    if stages.schedule in ("zbv", "dualpipev"):
        return min(ranks, 3)
    if len(stages.layer_counts) == ranks:
        return 2 if stages.schedule == "interleaved_1f1b" else 1
    # Rank 0 receives the inputs of its next virtual stage while it is still in the current round.
    round_size = micro_batches // (micro_batches // ranks)
    if stages.splits_backward:
        return round_size - ranks + 1 + 3 * ranks // 4
    return round_size - ranks + 3 + ranks // 4
