"""The page's plots, as Plotly figures."""

import html
import math
import re
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from meshmoe.trainer.metrics.load import COLOURS, relative_load
from meshmoe.trainer.parallel.expert.replica_plan import plan_replicas, rank_loads
from meshmoe.trainer.report.runs import Run

TITLES = {
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "eval_reward_accuracy": "Held-out preference accuracy",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
    "vision_seconds": "Vision encoder: seconds a step",
    "vision_imbalance": "Vision encoder: the busiest rank over the mean",
}
_PALETTE = [*qualitative.D3, *qualitative.Dark24]
# These bound the size of the page, in which a point takes 11 bytes.
_POINTS_PER_PLOT = 40_000
_MIN_POINTS_PER_RUN, _MAX_POINTS_PER_RUN = 200, 4_000
_FEW_POINTS = 30  # up to this many, each point gets a marker
_AXIS = {"gridcolor": "#e8e8e8", "linecolor": "#999", "zeroline": False, "automargin": True}
_LAYOUT = {
    "template": "none",
    "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
    "font": {"family": "system-ui, sans-serif", "size": 12},
    "showlegend": False,
    "xaxis": _AXIS,
    "yaxis": _AXIS,
}


def colour(index: int) -> str:
    """Return the colour of the run at this index."""
    return _PALETTE[index % len(_PALETTE)]


def downsample(steps: np.ndarray, values: np.ndarray, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a curve to about `points` finite points that draw the same line.

    It keeps both ends, and the minimum and the maximum of each bucket, so no spike is lost.
    """
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    if len(values) <= points:
        return steps, values
    width = math.ceil(len(values) / (points // 2))
    buckets = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(buckets)) * width
    ends = [0, len(values) - 1]
    kept = np.unique([*ends, *(starts + buckets.argmin(1)), *(starts + buckets.argmax(1))])
    return steps[kept], values[kept]


def curves(runs: Sequence[Run], key: str) -> go.Figure | None:
    """Plot one metric of every run, or return None if no run has logged it.

    A trace's `meta` is its run's index, by which the page's checkboxes hide it.
    """
    figure = go.Figure(layout=_LAYOUT)
    points = min(max(_POINTS_PER_PLOT // len(runs), _MIN_POINTS_PER_RUN), _MAX_POINTS_PER_RUN)
    for index, run in reversed(list(enumerate(runs))):  # the best is drawn on top
        steps, values = downsample(run.curves.steps, run.curves.values[key], points)
        if len(steps):
            figure.add_scatter(
                x=steps.astype(np.uint32),
                y=values.clip(-3e38, 3e38).astype(np.float32),
                name=html.escape(run.name, quote=False),  # Plotly would interpret HTML tags
                meta=index,
                mode="lines+markers" if len(steps) <= _FEW_POINTS else "lines",
                line={"color": colour(index), "width": 1.4},
                hovertemplate="%{fullData.name}<br>step %{x:,}: %{y:.5~g}<extra></extra>",
            )
    figure.update_xaxes(title_text="step")
    if key == "grad_norm":
        figure.update_yaxes(type="log", tickformat=".3~g", nticks=5)
    return figure if figure.data else None


def load_map(run: Run) -> go.Figure | None:
    """Plot a run's latest expert load by layer and expert, or return None if it has none."""
    try:
        return _heatmap(run, relative_load((run.curves.load_row or {})["expert_load"]), "expert")
    except (KeyError, ValueError, TypeError):
        return None


def rank_load_map(run: Run) -> go.Figure | None:
    """Plot that load by rank of the expert axis, after any replicas. It needs such an axis."""
    ranks = run.layout.expert if run.layout else 1
    slots = run.settings.get("ep_plan.redundant_experts", 0)  # a run has resolved `auto`
    try:
        counts = (run.curves.load_row or {})["expert_load"]
        if ranks == 1 or any(len(layer) % ranks for layer in counts):
            return None
        loads = [rank_loads(layer, ranks, plan_replicas(layer, ranks, slots)) for layer in counts]
        return _heatmap(run, relative_load(loads), "expert rank")
    except (KeyError, ValueError, TypeError):
        return None


def _heatmap(run: Run, load: np.ndarray, column: str) -> go.Figure:
    row = run.curves.load_row or {}
    named = (re.fullmatch(r"expert_imbalance/layer_(\d+)", key) for key in row)
    layers = sorted(int(match[1]) for match in named if match)
    top = max(COLOURS)
    heatmap = go.Heatmap(
        z=load.astype(np.float32),
        y=[str(layer) for layer in (layers if len(layers) == len(load) else range(len(load)))],
        zmin=0,
        zmax=top,
        colorscale=[(ratio / top, f"rgb{rgb}") for ratio, rgb in COLOURS.items()],
        colorbar={"thickness": 10, "ticksuffix": "x", "outlinewidth": 0},
        hovertemplate="layer %{y}, " + column + " %{x}: %{z:.2f} times the mean<extra></extra>",
    )
    figure = go.Figure(heatmap, layout=_LAYOUT)
    figure.update_xaxes(title_text=column, showgrid=False)
    figure.update_yaxes(title_text="layer", type="category", autorange="reversed", showgrid=False)
    return figure
