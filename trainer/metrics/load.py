"""Expert load: how evenly tokens are routed, whether routing has collapsed, and a heatmap.

It imports no torch at run time, as the report and the loggers' process draw the heatmap too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# A layer has collapsed when the less busy half of its experts gets under _STARVED_FRACTION of the
# tokens for _PATIENCE steps in a row. Early in training, routers do so briefly and then recover.
_STARVED_FRACTION = 0.01
_PATIENCE = 40
_MIN_TOKENS_PER_EXPERT = 8  # with fewer on average, experts are idle by chance

# The heatmap's RGB colour for an expert's tokens over its layer's mean.
COLOURS = {0: (33, 102, 172), 1: (247, 247, 247), 4: (178, 24, 43)}
CAPTION = "Rows are layers and columns are experts. Blue: idle. White: even. Red: 4x or more."


@dataclass(frozen=True)
class Load:
    """The tokens that were routed to each expert, over all ranks and before any were dropped."""

    layers: list[int]  # the indices of the MoE layers
    counts: "Tensor"  # [layers, E], int64, on the host

    def relative(self) -> "Tensor":
        """Return each expert's tokens over its layer's mean."""
        return self.counts / self.counts.double().mean(1, keepdim=True)

    def imbalance(self, name: str) -> dict[str, float]:
        """Return the busiest expert's load over the mean, for the worst layer and for each."""
        values = self.relative().amax(1).tolist() if self.layers else []
        return self.by_layer(name, max(values, default=np.nan), values)

    def dead(self) -> dict[str, float]:
        """Return the number of experts that got no token, in total and for each layer."""
        values = (self.counts == 0).sum(1).tolist()
        return self.by_layer("dead_experts", sum(values), values)

    def by_layer(self, name: str, overall: float, values: list[float]) -> dict[str, float]:
        """Return the metric `name`, and `name/layer_N` for each MoE layer."""
        layers = zip(self.layers, values, strict=True)
        return {name: overall} | {f"{name}/layer_{layer}": value for layer, value in layers}


class CollapseWatch:
    """Detects routing collapse, in which a layer sends nearly all tokens to a few experts."""

    def __init__(self) -> None:
        self._streaks: Mapping[int, int] = {}  # consecutive starved steps, by layer
        self._warned = False

    def check(self, load: Load) -> str | None:
        """Take one step's load, and return a warning the first time that a layer has collapsed."""
        experts, totals = load.counts.shape[1], load.counts.sum(1)
        if self._warned or experts < 2:
            return None
        quiet_half = load.counts.sort().values[:, : experts // 2].sum(1)
        enough_tokens = totals >= _MIN_TOKENS_PER_EXPERT * experts
        is_starved = (quiet_half < _STARVED_FRACTION * totals) & enough_tokens
        starved = [layer for layer, flag in zip(load.layers, is_starved, strict=True) if flag]
        self._streaks = {layer: self._streaks.get(layer, 0) + 1 for layer in starved}
        collapsed = [layer for layer in starved if self._streaks[layer] >= _PATIENCE]
        if not collapsed:
            return None
        self._warned = True
        return (
            f"routing has collapsed in layer {', '.join(map(str, collapsed))}: half of the experts "
            f"get under {_STARVED_FRACTION:.0%} of the tokens. Raise "
            "model.moe.balance_loss_weight, or try router=sigmoid_bias or a lower optimizer.lr."
        )


def relative_load(counts: list[list[int]]) -> np.ndarray:
    """Return each expert's tokens over its layer's mean, from a row's `expert_load`."""
    load = np.array(counts, dtype=float)
    return load / load.mean(1, keepdims=True).clip(min=1e-9)


def heatmap(counts: list[list[int]]) -> np.ndarray:
    """Draw a row's `expert_load` as an RGB image, `[height, width, 3]`."""
    load, channels = relative_load(counts), zip(*COLOURS.values(), strict=True)
    cells = np.stack([np.interp(load, list(COLOURS), channel) for channel in channels], axis=-1)
    zoom = max(2, min(32, 768 // max(load.shape)))
    return cells.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
