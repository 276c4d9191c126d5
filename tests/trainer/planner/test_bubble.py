"""The bubble's formulas against the schedules played through, and those against a count by hand."""

import pytest

from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.planner.cost.bubble import Seconds, played, when_even

OWN = {"gpipe": 1, "1f1b": 1, "interleaved_1f1b": 3, "zero_bubble": 2, "zbv": 2, "dualpipev": 2}


@pytest.mark.parametrize("schedule", OWN)
@pytest.mark.parametrize(
    "rank", [Seconds(1, 1.2, 0.8), Seconds(1, 2.3, 0.6)], ids=["kept", "again"]
)
def test_even_stages_idle_as_the_formula_says(schedule, rank):
    own = OWN[schedule]
    for ranks in (2, 4, 8):
        plan = Stages(schedule, ranks, (1,) * ranks * own)
        by_stage = [Seconds(*(one / own for one in rank))] * ranks * own
        for count in filter(plan.takes, (ranks, 2 * ranks, 16 * ranks)):
            assert when_even(plan, count, rank) == pytest.approx(played(plan, count, by_stage))


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_stage_waits_only_for_the_quick_one(slow):
    """GPipe's slow stage never stops, but for one pass of the other each way."""
    by_stage = [Seconds(1, 1, 1)] * 2
    by_stage[slow] = Seconds(5, 5, 5)
    assert played(Stages("gpipe", 2, (1, 1)), 6, by_stage) == 3
