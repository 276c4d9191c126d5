"""Reads the experts' load from a run or a checkpoint, and spreads it over the expert ranks."""

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import METRICS
from meshmoe.trainer.metrics.jsonl import read_curves
from meshmoe.trainer.parallel.expert.replica_plan import plan_replicas, rank_loads
from meshmoe.trainer.stores import locate

KEY = "ep_plan.load_from"


class Imbalance(NamedTuple):
    """The routed rows of the busiest expert rank, over the mean."""

    per_layer: float  # the mean of each layer's busiest, for which the other ranks wait
    worst_layer: float
    fullest_rank: float  # of the rank with the most rows in all layers, and its worst layer again
    most_lent: int = 0  # the replicas that one owner sends in a layer


class RealLoad:
    """Tokens per expert in each MoE layer, as some run has routed them."""

    def __init__(self, counts: list[list[int]]) -> None:
        self._counts = counts
        self.imbalance = functools.cache(self._imbalance)

    def _imbalance(self, ranks: int, slots: int) -> Imbalance:
        by_rank, most_lent = np.empty((len(self._counts), ranks)), 0
        for layer, row in enumerate(self._counts):
            replicas = plan_replicas(row, ranks, slots)
            by_rank[layer] = rank_loads(row, ranks, replicas)
            lent = Counter(one.expert * ranks // len(row) for one in replicas)
            most_lent = max([most_lent, *lent.values()])
        relative = by_rank / by_rank.mean(1, keepdims=True)
        # A layer's buffers take about as much again as what it saves.
        held = (relative.sum(0) + relative.max(0)) / (len(relative) + 1)
        ratios = relative.max(1).mean(), relative.max(), held.max()
        return Imbalance(float(ratios[0]), float(ratios[1]), float(ratios[2]), most_lent)


def read_load(path: str, num_experts: int) -> RealLoad:
    """Read the latest load that a run has logged, or that of a checkpoint's last step."""
    given = locate(path, KEY)
    folder = history.existing_folder(KEY, given.parent if given.name == METRICS else given)
    logged = (read_curves(folder).load_row or {}).get("expert_load")
    if logged is None and (state := history.newest_state(folder)) is not None:
        logged = state.expert_load
    try:
        counts = [
            row
            for row in TypeAdapter(list[list[NonNegativeInt]]).validate_python(logged)
            if any(row)
        ]
    except ValidationError:
        counts = []
    if not counts:
        raise UserError(
            f"{KEY}: {folder} has no expert load. Give the folder of a MoE run, with its "
            f"{METRICS}, or a checkpoint that records the load."
        )
    if others := {len(row) for row in counts} - {num_experts}:
        raise UserError(
            f"{KEY}: {folder} has the load of {min(others)} experts, and "
            f"model.moe.num_experts={num_experts}. Give a run of this model."
        )
    return RealLoad(counts)
