"""The planner's pick against the best of all its candidates, measured on 2 CPU ranks.

python -m benchmarks.planner.pick [MODEL ...]

Every candidate is timed for two steps. The best of many noisy timings flatters its layout, so
the fastest few and the pick then take turns for many more, and their medians decide.
"""

import sys

from benchmarks.planner.models import MODELS
from benchmarks.planner.trials import measure_beside, measure_in_turn, search_for
from meshmoe.trainer.planner.report import describe_layout
from meshmoe.trainer.planner.search.best_first import Estimate

BOUND = 0.9
_RANKS = "parallel.world_size=2 train.global_batch_size=4"
_LENGTHS = {"grouped": 128, "latent": 256, "wide": 256}
_LIMITS = {"latent": 28_000_000}
_DOUBT = 1.1  # layouts that the planner puts over the limit by at most this factor are run too
_FINALISTS, _FINAL_STEPS = 12, 25


def _fitting(name: str, limit: float | None) -> list[Estimate]:
    memory = f"cluster.memory_bytes={round(limit)}" if limit else ""
    search = search_for(MODELS[name], _RANKS, f"train.seq_length={_LENGTHS[name]}", memory)
    fit = [one for one in search.ranked() if not one.excess]
    assert search.exhaustive
    return fit


def compare(name: str) -> bool:
    """Time a model's candidates, and return whether the pick is near the best and within memory."""
    limit = _LIMITS.get(name)
    candidates = _fitting(name, limit)
    pick, free = candidates[0], _fitting(name, None)[0]
    if limit:
        known = {one.choice for one in candidates}
        candidates += [one for one in _fitting(name, limit * _DOUBT) if one.choice not in known]
        print(
            f"{name}: {limit / 1e6:.0f} MB, where the free pick needs {free.memory.peak / 1e6:.0f}"
        )
    first = zip(candidates, measure_beside(pick, candidates, steps=2), strict=True)
    inside = [pair for pair in first if not limit or pair[1].peak_memory_bytes <= limit]
    inside.sort(key=lambda pair: -pair[1].tokens_per_second)
    finalists = [pick, *[one for one, _ in inside if one is not pick][:_FINALISTS]]
    results = measure_in_turn(finalists, _FINAL_STEPS)
    for estimate, result in zip(finalists, results, strict=True):
        speeds = (
            f"{result.tokens_per_second:,.0f} tokens/s, {estimate.tokens_per_second:,.0f} predicted"
        )
        print(f"  {speeds}: {describe_layout(estimate.setting)}")
    ratio = results[0].tokens_per_second / max(one.tokens_per_second for one in results)
    middle, peak = (
        inside[len(inside) // 2][1].tokens_per_second * ratio,
        results[0].peak_memory_bytes,
    )
    print(
        f"{name}: of {len(candidates)} candidates, the median reaches {middle:.2f} of the best, "
        f"and the pick {ratio:.2f}, in {peak / 1e6:.1f} MB",
        flush=True,
    )
    return ratio >= BOUND and (not limit or peak <= limit)


if __name__ == "__main__":
    sys.exit(not all([compare(name) for name in sys.argv[1:] or MODELS]))  # noqa: C419
