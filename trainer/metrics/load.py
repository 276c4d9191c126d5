"""How evenly the experts are used."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# A layer has collapsed when its less busy half of the experts gets under this share of the tokens,
_STARVED_SHARE = 0.01
# for this many steps in a row. Young routers lean on a few experts for a while, and recover.
_PATIENCE = 40
_LEAST_PAIRS_AN_EXPERT = 8  # with fewer, idle experts are chance


@dataclass(frozen=True)
class Load:
    layers: list[int]  # the MoE layers
    counts: Tensor  # [layers, E], int64, on the host: the routers' choices, before any dropping

    def relative(self) -> Tensor:
        """Each expert's tokens over its layer's mean."""
        return self.counts / self.counts.double().mean(1, keepdim=True)

    def imbalance(self, name: str) -> dict[str, float]:
        """The busiest expert over the mean: in the worst layer, and in each."""
        values = self.relative().amax(1).tolist() if self.layers else []
        return self.by_layer(name, max(values, default=np.nan), values)

    def dead(self) -> dict[str, float]:
        values = (self.counts == 0).sum(1).tolist()
        return self.by_layer("dead_experts", sum(values), values)

    def by_layer(self, name: str, overall: float, values: list[float]) -> dict[str, float]:
        layers = zip(self.layers, values, strict=True)
        return {name: overall} | {f"{name}/layer_{layer}": value for layer, value in layers}


class CollapseWatch:
    def __init__(self) -> None:
        self._streaks: Mapping[int, int] = {}
        self._warned = False

    def check(self, load: Load) -> str | None:
        """A warning, at most once."""
        experts, totals = load.counts.shape[1], load.counts.sum(1)
        if self._warned or experts < 2:
            return None
        quiet = load.counts.sort().values[:, : experts // 2].sum(1)
        starved = (quiet < _STARVED_SHARE * totals) & (totals >= _LEAST_PAIRS_AN_EXPERT * experts)
        layers = [layer for layer, flag in zip(load.layers, starved, strict=True) if flag]
        self._streaks = {layer: self._streaks.get(layer, 0) + 1 for layer in layers}
        layers = [layer for layer in layers if self._streaks[layer] >= _PATIENCE]
        if not layers:
            return None
        self._warned = True
        return (
            f"routing has collapsed in layer {', '.join(map(str, layers))}: half of the experts "
            f"get under {_STARVED_SHARE:.0%} of the tokens. Raise model.moe.balance_loss_weight, "
            "or try router=sigmoid_bias or a lower optimizer.lr."
        )
