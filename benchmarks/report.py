"""Turns the benchmark's logged runs into figures, ratios, verdicts and printed tables.

A side is one implementation with its settings, and a row is one comparison between sides.
"""

import itertools
import math
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.rows import Row, Target
from benchmarks.runs import Rows, RunFailed
from meshmoe.trainer.display import table

_WORDS = {"speed": "tokens/s", "memory": "peak memory", "time": "time of a step"}


@dataclass(frozen=True)
class Run:
    """One run of one side."""

    speed: float  # tokens a second
    time: float  # seconds a step
    memory: float  # peak bytes of the fullest rank
    loss: float  # of the last step
    peak_share: float  # the model's FLOP/s over the matmul peak


# By side: its runs, or why it has none.
Results = Mapping[str, Sequence[Run] | str]


def summarise(logged: Rows, step_tokens: int, peak_speed: float) -> Run:
    """Reduce a run's log to its figures. The first third of the steps is warm-up.

    `peak_speed` is the tokens/s that the measured matmul peak would give.
    """
    if any(row.get("skipped") or not math.isfinite(row["loss"]) for row in logged):
        raise RunFailed("its loss or gradient was not finite, so its speed means nothing")
    last = logged[-1]
    # A row's speed is over the steps since the row before it.
    warm = [row for old, row in itertools.pairwise(logged) if old["step"] >= last["step"] // 3]
    speed = statistics.median(row["tokens_per_second"] for row in warm or [last])
    memory = last["peak_memory_bytes"]
    return Run(speed, step_tokens / speed, memory, last["loss"], speed / peak_speed)


def _median(runs: Sequence[Run], figure: str) -> float:
    return statistics.median(getattr(run, figure) for run in runs)


def ratios(row: Row, results: Results) -> list[dict[str, Any]]:
    """Return the ratios of the medians, for each of our sides over each baseline that ran."""
    found = []
    for side, baseline in itertools.product(row.sides, row.sides):
        ours, theirs = results[side.name], results[baseline.name]
        if side.baseline or not baseline.baseline:
            continue
        if isinstance(ours, str) or isinstance(theirs, str):
            continue
        medians = {figure: _median(ours, figure) / _median(theirs, figure) for figure in _WORDS}
        by_round = [a.speed / b.speed for a, b in zip(ours, theirs, strict=True)]
        found.append({"side": side.name, "over": baseline.name, **medians, "by_round": by_round})
    return found


def verdict(target: Target, value: float | None) -> str:
    """Say whether a ratio meets its target. Higher is better for speed, and lower otherwise."""
    if value is None:
        return "not measured"
    sign = 1 if target.ratio == "speed" else -1
    if sign * value < sign * target.must:
        return "MISSED"
    return "met, and the aim" if target.aim and sign * value >= sign * target.aim else "met"


def verdicts(row: Row, results: Results) -> list[dict[str, Any]]:
    """Judge the row's first side against its first baseline, for each of the row's targets."""
    pair = row.sides[0].name, next(side.name for side in row.sides if side.baseline)
    judged = next((one for one in ratios(row, results) if (one["side"], one["over"]) == pair), {})
    values = [judged.get(target.ratio) for target in row.targets]
    return [
        {**vars(target), "over": pair[1], "value": value, "verdict": verdict(target, value)}
        for target, value in zip(row.targets, values, strict=True)
    ]


def flop_rate(flops: float) -> str:
    return f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 5e12 else f"{flops / 1e9:,.1f} GFLOP/s"


def _absent(sides: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each side that has a reason in place of results."""
    for name, reason in sides.items():
        if isinstance(reason, str):
            yield f"{name}  {textwrap.indent(reason, '    ').lstrip()}"


def training_lines(row: Row, results: Results) -> Iterator[str]:
    """Yield the table of a training row, and then its ratios."""
    rows = [["side", "tokens/s", "lowest", "highest", "peak GB", "of peak", "last loss"]]
    for name, runs in results.items():
        if isinstance(runs, str):
            continue
        speeds = [run.speed for run in runs]
        cells = [f"{speed:,.0f}" for speed in (statistics.median(speeds), min(speeds), max(speeds))]
        cells.append(f"{_median(runs, 'memory') / 1e9:.2f}")
        cells += f"{_median(runs, 'peak_share'):.0%}", f"{_median(runs, 'loss'):.3f}"
        rows.append([name, *cells])
    yield from table(rows, "lrrrrrr")
    yield from _absent(results)
    for one in ratios(row, results):
        yield (
            f"{one['side']} / {one['over']}: tokens/s {one['speed']:.2f} (rounds "
            f"{min(one['by_round']):.2f} to {max(one['by_round']):.2f}), memory {one['memory']:.2f}"
        )


def verdict_lines(row: Row, results: Results) -> Iterator[str]:
    """Yield a line for each of the row's targets."""
    for one in verdicts(row, results):
        value = "" if one["value"] is None else f" {one['value']:.3f},"
        bound = f"at {'least' if one['ratio'] == 'speed' else 'most'} {one['must']:g}"
        aim = f" (aim {one['aim']:g})" if one["aim"] else ""
        yield f"target: {_WORDS[one['ratio']]}{value} {bound}{aim}: {one['verdict']}"


def layer_lines(timings: Mapping[str, Any], flops: float, peak: float) -> Iterator[str]:
    """Yield the table of what benchmarks.layer measured. `flops` are those of both passes."""
    heads = "forward ms", "backward ms", "both ms", "lowest", "highest", "of peak"
    rows = [["side", *heads, "forward, backward"]]
    totals = {}
    for name, timing in timings.items():
        if isinstance(timing, str):
            continue
        forward, backward = (statistics.median(timing[key]) for key in ("forward", "backward"))
        both = [a + b for a, b in zip(timing["forward"], timing["backward"], strict=True)]
        totals[name] = total = statistics.median(both)
        cells = [f"{1e3 * time:,.2f}" for time in (forward, backward, total, min(both), max(both))]
        cells.append(f"{flops / total / peak:.0%}")
        rates = f"{flop_rate(flops / 3 / forward)}, {flop_rate(2 * flops / 3 / backward)}"
        rows.append([name, *cells, rates])
    yield from table(rows, "lrrrrrrl")
    yield from _absent(timings)
    for ours, theirs in itertools.product(totals, totals):
        if ours.startswith("meshmoe") and not theirs.startswith("meshmoe"):
            yield f"{ours} / {theirs}: tokens/s {totals[theirs] / totals[ours]:.2f}"
    # In bf16 the peers round their router's logits, so a few tokens go to other experts.
    if others := list(totals)[1:]:
        gaps = ", ".join(f"{name} {timings[name]['difference']:.1e}" for name in others)
        yield f"output's relative distance from {next(iter(totals))}'s: {gaps}"
