"""How benchmark runs are summarised, compared with their targets, and printed."""

import math

import pytest

from benchmarks import report, throughput
from benchmarks.rows import Row, Side, Target
from benchmarks.runs import RunFailed, python

SIDES = Side("ours", ()), Side("peer", (), "autocast", True), Side("other", (), "ep", True)
ROW = Row("bench", "", SIDES, (Target("speed", 1.6, 2.2), Target("memory", 0.85, 0.7)))


def logged(speeds):
    return [
        {"step": step, "tokens_per_second": speed, "peak_memory_bytes": step, "loss": 1.0}
        for step, speed in speeds.items()
    ]


def runs(speeds, memory):
    return [report.Run(speed, 1 / speed, memory, 1.0, 0.5) for speed in speeds]


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ({1: 1, 2: 1, 3: 40, 4: 10, 5: 30, 6: 20}, 25),
        ({1: 1, 5: 1, 10: 30, 15: 20}, 25),  # the row of step 5 covers steps 2 to 5
        ({1: 1, 6: 25}, 25),
    ],
)
def test_a_run_is_the_median_of_its_warm_steps(speeds, expected):
    run = report.summarise(logged(speeds), step_tokens=100, peak_speed=50)
    assert run == report.Run(expected, 4, max(speeds), 1.0, 0.5)


@pytest.mark.parametrize("fault", [{"skipped": True}, {"loss": math.nan}])
def test_a_run_that_diverged_has_no_speed(fault):
    first, last = logged({1: 1, 2: 1})
    with pytest.raises(RunFailed, match="not finite"):
        report.summarise([first | fault, last], 1, 1)


@pytest.mark.parametrize(
    ("target", "values"),
    [(Target("speed", 1.6, 2.2), (1.59, 1.6, 2.2)), (Target("memory", 0.85, 0.7), (0.9, 0.8, 0.7))],
)
def test_verdicts_know_which_way_is_better(target, values):
    assert [report.verdict(target, v) for v in values] == ["MISSED", "met", "met, and the aim"]


def test_the_table_shows_medians_spread_ratios_and_who_did_not_run():
    results = {"ours": runs([300, 200, 180], 1.8e9), "peer": runs([100, 125, 90], 2e9)}
    results["other"] = "not run: needs accelerate"
    lines = [*report.training_lines(ROW, results), *report.verdict_lines(ROW, results)]
    assert [" ".join(line.split()) for line in lines[1:]] == [
        "ours 200 180 300 1.80 50% 1.000",
        "peer 100 90 125 2.00 50% 1.000",
        "other not run: needs accelerate",
        "ours / peer: tokens/s 2.00 (rounds 1.60 to 3.00), memory 0.90",
        "target: tokens/s 2.000, at least 1.6 (aim 2.2): met",
        "target: peak memory 0.900, at most 0.85 (aim 0.7): MISSED",
    ]


def test_sides_alternate_and_a_failed_peer_is_not_replaced_in_the_verdict(monkeypatch):
    order = []

    def run(side, machine):
        order.append(side.name)
        if side.name == "peer":
            raise RunFailed("out of memory")
        return runs([1], 1)[0]

    monkeypatch.setattr(throughput, "_run", run)
    results = throughput.measure(ROW, 2, None)
    assert order == ["ours", "peer", "other", "ours", "other"]
    assert results["peer"] == "failed: out of memory"
    assert {one["verdict"] for one in report.verdicts(ROW, results)} == {"not measured"}


def test_a_failing_run_gives_the_end_of_its_error():
    with pytest.raises(RunFailed, match=r"ZeroDivisionError: division by zero$"):
        python("-c", "1 / 0")


def test_a_run_is_stopped_once_it_is_done():
    assert python("-c", "import time; time.sleep(600)", done=lambda: True) == ""
