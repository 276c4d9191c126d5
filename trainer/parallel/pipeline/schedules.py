"""The order in which a pipeline rank computes, sends and receives.

The compute orders are those of `torch.distributed.pipelining`: GPipe (arXiv 1811.06965), 1F1B and
its interleaved form (arXiv 2104.04473), zero bubble (arXiv 2401.10241), ZBV and DualPipeV.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from meshmoe.trainer.config.stages import Stages

# Forward, backward, and the weights' gradients where the schedule puts those off.
Kind = Literal["F", "B", "W"]
Action = tuple[Kind, int]  # with the stage's number among the rank's own
KINDS: tuple[Kind, ...] = "F", "B", "W"


class Instruction(NamedTuple):
    """For the stage's next micro-batch. A pass ends by sending its result on."""

    kind: Kind
    stage: int
    receive: bool = False  # only post the receive of that pass's input


def _in_rounds(ranks: int, own: int, count: int, rank: int, *, split: bool) -> Iterator[Action]:
    each = count // max(1, count // ranks)
    total = own * count
    ahead = min(total, (own - 1) * each + (2 - split) * (ranks - 1 - rank))
    behind = ahead + rank
    for step in range(total + behind):
        if step < total:
            yield "F", step // each % own
        if 0 <= step - ahead < total:
            yield "B", own - 1 - (step - ahead) // each % own
        if split and step >= behind:
            yield "W", own - 1 - (step - behind) // each % own


def _spelt(text: str) -> list[Action]:
    return [(word[0], int(word[1])) for word in text.split()]  # type: ignore[misc]


def _zbv(ranks: int, count: int, rank: int) -> list[Action]:
    """Planned for enough micro-batches to fill the V. The caller drops those past `count`."""
    left, full = ranks - rank, max(count, 2 * ranks - 1)
    early = 2 * left - 1 + rank
    return _spelt(
        "F0 " * (2 * left - 1)
        + "F1 F0 " * rank
        + "F1 B1 W1 " * left
        + "F0 B0 W0 F1 B1 W1 " * (full - early)
        + "B0 W0 F1 B1 W1 " * (early - ranks)
        + "B0 B1 " * rank
        + "B0 W0 " * left
        + "W1 " * rank
        + "W0 " * rank
    )


def _dualpipev(ranks: int, count: int, rank: int) -> Iterator[Action]:
    """I is a backward pass that leaves its weights' gradients, and Q takes the oldest of those."""
    left, done = ranks - rank - 1, rank + 1
    winding_down = ["B1", "B0"] * done
    first_split = 2 * (done // 2) + (rank % 2 == 0)
    winding_down[first_split:] = (f"I{word[1]}" for word in winding_down[first_split:])
    text = (
        "F0 " * 2 * left
        + "F0 F1 " * done
        + "I1 Q0 F1 " * left
        + "F0 B1 F1 B0 " * (count - 2 * ranks + done)
        + "B1 F1 B0 " * left
        + " ".join([*winding_down, ""])
        + "Q0 I0 " * left
        + "Q0 " * done
    )
    waiting: list[int] = []
    for letter, digit in map(tuple, text.split()):
        if letter == "Q":
            if waiting:
                yield "W", waiting.pop(0)
        elif letter == "I":
            waiting.append(int(digit))
            yield "B", int(digit)
        else:
            yield from _spelt(f"B{digit} W{digit}" if letter == "B" else f"F{digit}")


def actions(stages: Stages, count: int, rank: int) -> Iterator[Action]:
    ranks, own = stages.ranks, len(stages.layer_counts) // stages.ranks
    if stages.schedule in ("gpipe", "1f1b"):
        ahead = count if stages.schedule == "gpipe" else min(count, ranks - rank)
        return iter(_spelt("F0 " * ahead + "B0 F0 " * (count - ahead) + "B0 " * ahead))
    if stages.schedule == "dualpipev":
        return _dualpipev(ranks, count, rank)
    if stages.schedule == "zbv":
        return _up_to(count, _zbv(ranks, count, rank))
    return _in_rounds(ranks, own, count, rank, split=stages.splits_backward)


def _up_to(count: int, planned: list[Action]) -> Iterator[Action]:
    seen = dict.fromkeys(planned, 0)
    for action in planned:
        seen[action] += 1
        if seen[action] <= count:
            yield action


@functools.lru_cache(maxsize=256)
def in_dependency_order(stages: Stages, count: int) -> list[tuple[int, int, int, int]]:
    """All ranks' actions, each after the one whose result it takes.

    Each is a rank, a stage, an index into "FBW", and that other's place here, from 1, or 0.
    """
    last, waiting = len(stages.layer_counts) - 1, []
    for rank in range(stages.ranks):
        own = list(stages.held_by(rank))
        waiting.append([(own[n], "FBW".index(kind)) for kind, n in actions(stages, count, rank)])
        waiting[-1].reverse()
    places: list[tuple[list[int], ...]] = [([], [], []) for _ in range(last + 1)]
    order: list[tuple[int, int, int, int]] = []
    while any(waiting):
        for rank, left in enumerate(waiting):
            while left:
                stage, kind = left[-1]
                done, source = places[stage][kind], stage + (-1, 1, last + 1)[kind]
                before = places[source][kind] if 0 <= source <= last else None
                if before is not None and len(before) <= len(done):
                    break
                order.append((rank, *left.pop(), before[len(done)] if before else 0))
                done.append(len(order))
    return order


def next_stage(stages: Stages, kind: Kind, stage: int) -> int | None:
    """The one that takes the result of this pass."""
    target = stage + (1 if kind == "F" else -1)
    return target if kind != "W" and 0 <= target < len(stages.layer_counts) else None


def program(stages: Stages, count: int, rank: int) -> list[Instruction]:
    """The rank's step, with its receives.

    All ranks' passes are put in one order, by when they would end if the stages took alike. A
    receive has the place of its send in that order. So it is posted shortly before the data comes,
    and the ranks cannot deadlock even if every send and receive blocks, as NCCL's may.
    """
    costs = 1, 1 if stages.splits_backward else 2, 1
    ends, free, passes = [0], [0] * stages.ranks, []
    for home, stage, kind, source in in_dependency_order(stages, count):
        free[home] = max(free[home], ends[source]) + costs[kind]
        ends.append(free[home])
        passes.append((free[home], home, Instruction(KINDS[kind], stage)))
    instructions = []
    for _, home, one in sorted(passes):
        target = next_stage(stages, one.kind, one.stage)
        if home == rank:
            instructions.append(one)
        elif target is not None and stages.home(target) == rank:
            instructions.append(Instruction(one.kind, target, receive=True))
    return instructions


def most_waiting(stages: Stages, count: int) -> int:
    """A bound on the receives that a rank's `program` has posted for passes yet to begin."""
    ranks = stages.ranks
    if ranks == 1:
        return 0
    if stages.schedule in ("zbv", "dualpipev"):
        return min(ranks, 3)
    if len(stages.layer_counts) == ranks:
        return 2 if stages.schedule == "interleaved_1f1b" else 1
    # The first rank is sent its next stage's inputs while it is still in a round of the last one.
    surplus = count // (count // ranks) - ranks
    return surplus + (1 + 3 * ranks // 4 if stages.splits_backward else 3 + ranks // 4)
