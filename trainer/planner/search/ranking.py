"""Keeps the layouts that fit in memory and would start, or says why there are none."""

from meshmoe.trainer.checks.requirements import check_patterns
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.cost.limits import unmodelled
from meshmoe.trainer.planner.search.advice import nothing_fits
from meshmoe.trainer.planner.search.best_first import Estimate, Search


class NothingFits(UserError):
    smallest: Estimate


def fitting(search: Search, *, submitted: bool = False) -> list[Estimate]:
    """Return the layouts that fit, fastest first. `submitted` means that SLURM gives the nodes."""
    config, estimates = search.config, search.ranked()
    fit = [one for one in estimates if not one.excess]
    if not fit:
        error = NothingFits(nothing_fits(search, estimates[0], submitted=submitted))
        error.smallest = estimates[0]
        raise error
    return _that_would_start(config, fit) if unmodelled(config) else fit


def _that_would_start(config: RunConfig, estimates: list[Estimate]) -> list[Estimate]:
    """Check the plans that the cost model does not follow against the model's modules."""
    refusals: dict[tuple[object, ...], UserError | None] = {}

    def refusal(estimate: Estimate) -> UserError | None:
        one = estimate.choice
        axes = one.tensor, one.ulysses, one.ring, one.expert > 1, one.expert_tensor > 1
        key = *axes, one.recompute.kind  # all that the check depends on
        if key not in refusals:
            refusals[key] = None
            try:
                check_patterns(estimate.applied(config))
            except UserError as error:
                refusals[key] = error
        return refusals[key]

    if passed := [one for one in estimates if refusal(one) is None]:
        return passed
    raise refusal(estimates[0]) or AssertionError
