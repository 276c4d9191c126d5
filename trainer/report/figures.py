"""The page's plots, as Plotly figures."""

import html
import re
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from meshmoe.trainer.metrics.picture import COLOURS, relative_load
from meshmoe.trainer.report.runs import Run
from meshmoe.trainer.report.thinning import thinned

TITLES = {
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}
_PALETTE = [*qualitative.D3, *qualitative.Dark24]
# In a plot, over all runs and of one run. A point takes 11 bytes of the page.
_POINTS, _LEAST_POINTS, _MOST_POINTS = 40_000, 200, 4_000
_FEW_POINTS = 30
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
    return _PALETTE[index % len(_PALETTE)]


def curves(runs: Sequence[Run], key: str) -> go.Figure | None:
    """A trace's `meta` is its run's place in `runs`."""
    figure = go.Figure(layout=_LAYOUT)
    most = min(max(_POINTS // len(runs), _LEAST_POINTS), _MOST_POINTS)
    for index, run in reversed(list(enumerate(runs))):  # the best is drawn on top
        steps, values = thinned(run.curves.steps, run.curves.values[key], most)
        if len(steps):
            figure.add_scatter(
                x=steps.astype(np.uint32),
                y=values.clip(-3e38, 3e38).astype(np.float32),
                name=html.escape(run.name, quote=False),  # Plotly would obey tags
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
    row = run.curves.load_row or {}
    try:
        load = relative_load(row["expert_load"])
    except (KeyError, ValueError, TypeError):
        return None
    named = (re.fullmatch(r"expert_imbalance/layer_(\d+)", key) for key in row)
    layers = sorted(int(match[1]) for match in named if match)
    top = max(COLOURS)
    heatmap = go.Heatmap(
        z=load.astype(np.float32),
        y=[str(layer) for layer in (layers if len(layers) == len(load) else range(len(load)))],
        zmin=0,
        zmax=top,
        colorscale=[(share / top, f"rgb{rgb}") for share, rgb in COLOURS.items()],
        colorbar={"thickness": 10, "ticksuffix": "x", "outlinewidth": 0},
        hovertemplate="layer %{y}, expert %{x}: %{z:.2f} times the mean<extra></extra>",
    )
    figure = go.Figure(heatmap, layout=_LAYOUT)
    figure.update_xaxes(title_text="expert", showgrid=False)
    figure.update_yaxes(title_text="layer", type="category", autorange="reversed", showgrid=False)
    return figure
