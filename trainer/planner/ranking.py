"""The layouts that fit and would start, best first, or else why there are none."""

import functools

from meshmoe.trainer.checks.requirements import check_patterns
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.cost.limits import unmodelled
from meshmoe.trainer.planner.search.advice import nothing_fits
from meshmoe.trainer.planner.search.choice import Choice
from meshmoe.trainer.planner.search.search import Estimate, Search


class NothingFits(UserError):
    smallest: Estimate


def _starting(config: RunConfig, ranks: int, estimates: list[Estimate]) -> list[Estimate]:
    """Plans and classes of the user's own are checked against the real modules."""

    @functools.cache
    def refusal(choice: Choice) -> UserError | None:
        try:
            check_patterns(choice.applied(config, ranks))
        except UserError as error:
            return error
        return None

    firsts: dict[tuple[object, ...], Choice] = {}

    def verdict(one: Choice) -> UserError | None:
        cuts = one.tensor, one.ulysses, one.ring, one.expert > 1, one.expert_tensor > 1
        return refusal(firsts.setdefault((*cuts, one.recompute.kind), one))

    if passed := [one for one in estimates if verdict(one.choice) is None]:
        return passed
    raise verdict(estimates[0].choice) or AssertionError


def fitting(search: Search, *, submitted: bool = False) -> list[Estimate]:
    """`submitted`: the nodes are those that a SLURM job asks for."""
    config, estimates = search.config, search.ranked()
    fit = [one for one in estimates if not one.excess]
    if not fit:
        error = NothingFits(nothing_fits(search, estimates[0], submitted=submitted))
        error.smallest = estimates[0]
        raise error
    return _starting(config, search.machine.world_size, fit) if unmodelled(config) else fit
