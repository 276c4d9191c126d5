"""Our orders of work, against torch's own schedules."""

from types import SimpleNamespace

import pytest
from torch.distributed import pipelining

from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.pipeline.schedules import compute_order
from meshmoe.trainer.planner.cost.order import fullest_moments, moments

OWN = {"interleaved_1f1b": (2, 3), "zero_bubble": (1, 2), "zbv": (2,), "dualpipev": (2,)}
TORCHS = {
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}
LETTERS = {"FORWARD": "F", "BACKWARD_INPUT": "B", "BACKWARD_WEIGHT": "W"}


def torchs_orders(plan, count):
    stages = [
        SimpleNamespace(
            stage_index=n,
            num_stages=len(plan.layer_counts),
            group_size=plan.ranks,
            group_rank=0,
            submod=None,
        )
        for n in plan.held_by(0)
    ]
    orders = TORCHS[plan.schedule](stages, count, loss_fn=print).pipeline_order
    for rank in range(plan.ranks):
        own, order = list(plan.held_by(rank)), []
        for action in filter(None, orders[rank]):
            for one in action.sub_actions or [action]:
                letter = one.computation_type.name
                kinds = LETTERS.get(letter) or "B" + "W" * plan.splits_backward
                order += [(kind, own.index(one.stage_index)) for kind in kinds]
        yield order


@pytest.mark.parametrize("schedule", OWN)
def test_the_orders_are_torchs(schedule):
    for ranks in (2, 3, 4):
        for own in OWN[schedule]:
            plan = Stages(schedule, ranks, (1,) * ranks * own)
            for count in filter(plan.takes, range(1, 4 * ranks + 1)):
                ours = [list(compute_order(plan, count, rank)) for rank in range(ranks)]
                assert ours == list(torchs_orders(plan, count)), (ranks, own, count)


def most_held(some):
    return max(sum(one.forwards) - sum(one.finished) for one in some)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", *OWN])
def test_a_shortened_step_is_as_full_as_the_whole(schedule):
    plan = Stages(schedule, 4, (1,) * 4 * OWN.get(schedule, [1])[-1])
    for rank in range(4):
        assert most_held(fullest_moments(plan, 40, rank)) == most_held(moments(plan, 40, rank))
    if schedule in ("gpipe", "1f1b"):
        assert most_held(moments(plan, 40, 1)) == (40 if schedule == "gpipe" else 3)
