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

With `ep_plan.overlap_microbatches`, the steady state runs an F and a B as a pair, which starts when
both inputs have come, and sends both results at its end.

A stage always takes its micro-batches in order, so an action needs no micro-batch number.

`compute_order` gives one rank's actions, in the same order as `torch.distributed.pipelining`.
`program` adds the receives, and is what the runtime executes. The planner reads these schedules
too, so this module does not import torch.
"""

import functools
import itertools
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
Turn = tuple[Action, ...]  # one action, or an F and a B that overlap


class Instruction(NamedTuple):
    """An action on a global stage's next micro-batch. An F or B ends by sending its result."""

    kind: Kind
    stage: int
    receive: bool = False  # do not compute, but post the receive for that action's input
    backward_stage: int | None = None  # this F is paired with a B of that stage

    @property
    def actions(self) -> list[tuple[Kind, int]]:
        """The kind and the stage of what it runs, in the order in which it sends the results."""
        if self.backward_stage is None:
            return [(self.kind, self.stage)]
        return [("F", self.stage), ("B", self.backward_stage)]


def compute_order(stages: Stages, micro_batches: int, rank: int) -> Iterator[Action]:
    """Yield the actions of one pipeline rank in one step.

    Of a pair, the B comes first, as it frees activations as fast as the F saves them.
    """
    return (action for turn in turns(stages, micro_batches, rank) for action in turn[::-1])


def turns(stages: Stages, micro_batches: int, rank: int) -> Iterator[Turn]:
    """Yield the same actions, with those that overlap together."""
    if stages.schedule == "gpipe":
        return zip([F0] * micro_batches + [B0] * micro_batches)
    if stages.schedule == "1f1b" and not stages.overlaps:
        return zip(_one_f_one_b(stages.ranks, micro_batches, rank))
    if stages.schedule == "zbv":
        return zip(_zbv(stages.ranks, micro_batches, rank))
    if stages.schedule == "dualpipev":
        actions = _dualpipev(stages.ranks, micro_batches, rank)
        return _dualpipe_pairs(actions) if stages.overlaps else zip(actions)
    return _interleaved(stages, micro_batches, rank)


def _one_f_one_b(ranks: int, micro_batches: int, rank: int) -> Iterator[Action]:
    warmup = min(micro_batches, ranks - rank)
    return iter([F0] * warmup + [B0, F0] * (micro_batches - warmup) + [B0] * warmup)


def _interleaved(stages: Stages, micro_batches: int, rank: int) -> Iterator[Turn]:
    """Yield interleaved 1F1B, or zero bubble if the schedule defers wgrad.

    A rank runs a round of micro-batches on one virtual stage, and then moves to the next. The
    forwards go up through the stages and the backwards go down, `warmup` steps behind. Pairs need
    a longer warm-up, since no B of a pair can follow from its F, on this rank or on a later one.
    """
    ranks, defers_wgrad = stages.ranks, stages.splits_backward
    virtual_stages = len(stages.layer_counts) // ranks
    round_size = micro_batches // max(1, micro_batches // ranks)
    forwards = virtual_stages * micro_batches
    warmup_per_later_rank = 1 if defers_wgrad and not stages.overlaps else 2
    warmup = (virtual_stages - 1) * round_size + warmup_per_later_rank * (ranks - 1 - rank)
    warmup = min(warmup + 1 if stages.overlaps else warmup, forwards)
    wgrad_delay = warmup + rank
    last = virtual_stages - 1
    for step in range(forwards + wgrad_delay):
        passes: list[Action] = []
        if step < forwards:
            passes.append(("F", step // round_size % virtual_stages))
        if 0 <= step - warmup < forwards:
            passes.append(("B", last - (step - warmup) // round_size % virtual_stages))
        yield from [tuple(passes)] if stages.overlaps and passes else zip(passes)
        if defers_wgrad and step >= wgrad_delay:
            yield (("W", last - (step - wgrad_delay) // round_size % virtual_stages),)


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


def _dualpipe_pairs(actions: Iterator[Action]) -> Iterator[Turn]:
    """Pair each F with a B of the rank's other stage that follows it."""
    left = deque(actions)
    while left:
        action = left.popleft()
        is_pair = left and (action, left[0]) in ((F0, B1), (F1, B0))
        yield (action, left.popleft()) if is_pair else (action,)


def next_stage(stages: Stages, kind: Kind, stage: int) -> int | None:
    """Return the stage that consumes this action's result, or None if no other stage does."""
    if kind == "W":
        return None
    target = stage + 1 if kind == "F" else stage - 1
    return target if 0 <= target < len(stages.layer_counts) else None


class Step(NamedTuple):
    """A rank's instruction in a global order. Positions in that order are counted from 1."""

    rank: int
    instruction: Instruction
    sources: tuple[int, ...]  # the positions of the other stages' steps that provide its inputs


@functools.lru_cache(maxsize=256)
def in_dependency_order(stages: Stages, micro_batches: int) -> list[Step]:
    """Sort all ranks' actions topologically, so that one pass over them can simulate the step."""
    queues = []
    for rank in range(stages.ranks):
        local = list(stages.held_by(rank))
        instructions = functools.cache(functools.partial(_instruction, local))
        queues.append(deque(map(instructions, turns(stages, micro_batches, rank))))

    # For each action that takes an input, the positions of the steps that have produced one.
    ready: dict[tuple[Kind, int], deque[int]] = {}
    outputs: dict[tuple[Kind, int], deque[int]] = {}
    for stage, kind in itertools.product(range(len(stages.layer_counts)), KINDS):
        if (consumer := next_stage(stages, kind, stage)) is not None:
            outputs[kind, stage] = ready[kind, consumer] = deque()

    @functools.cache
    def ends(instruction: Instruction) -> list[list[deque[int]]]:
        actions = instruction.actions
        return [[side[one] for one in actions if one in side] for side in (ready, outputs)]

    order: list[Step] = []
    while any(queues):
        before = len(order)
        for rank, queue in enumerate(queues):
            while queue:
                inputs, results = ends(queue[0])
                if not all(inputs):
                    break  # this rank has to wait for another
                order.append(Step(rank, queue.popleft(), tuple(map(deque.popleft, inputs))))
                for positions in results:
                    positions.append(len(order))
        assert len(order) > before, f"{stages} deadlocks with {micro_batches} micro-batches"
    return order


def _instruction(local_stages: list[int], turn: Turn) -> Instruction:
    (kind, index), *paired = turn
    backward_stage = local_stages[paired[0][1]] if paired else None
    return Instruction(kind, local_stages[index], backward_stage=backward_stage)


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
    for owner, instruction, sources in in_dependency_order(stages, micro_batches):
        start = max([clocks[owner], *(end_times[source] for source in sources)])
        clocks[owner] = start + sum(durations[kind] for kind, _ in instruction.actions)
        end_times.append(clocks[owner])
        timeline.append((clocks[owner], owner, instruction))

    instructions = []
    for _, owner, instruction in sorted(timeline):
        if owner == rank:
            instructions.append(instruction)
            continue
        for kind, stage in instruction.actions:
            target = next_stage(stages, kind, stage)
            if target is not None and stages.rank_of(target) == rank:
                instructions.append(Instruction(kind, target, receive=True))
    return instructions


def max_pending_receives(stages: Stages, micro_batches: int) -> int:
    """Return a bound on the receive buffers that a rank's `program` holds for future actions."""
    ranks = stages.ranks
    if ranks == 1:
        return 0
    if stages.schedule in ("zbv", "dualpipev"):
        return min(ranks, 3)
    if len(stages.layer_counts) == ranks:
        return 2 if stages.schedule == "interleaved_1f1b" or stages.overlaps else 1
    # Rank 0 receives the inputs of its next virtual stage while it is still in the current round.
    round_size = micro_batches // (micro_batches // ranks)
    if stages.splits_backward:
        return round_size - ranks + 1 + 3 * ranks // 4
    return round_size - ranks + 3 + ranks // 4
