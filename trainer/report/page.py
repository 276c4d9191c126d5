"""Fills in the page's template, which escapes every value."""

import json
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from meshmoe.trainer.metrics.summary import part_ranks, rank_tables
from meshmoe.trainer.report import figures
from meshmoe.trainer.report.runs import Run

# Plots that are left out where no run has the metric.
_OPTIONAL = "eval_reward_accuracy", "vision_seconds", "vision_imbalance"


def _settings_that_differ(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return each run's value, as text, for every config key on which the runs differ."""

    def shown(run: Run, key: str) -> str:
        value = run.settings.get(key, "")
        if isinstance(value, str):
            return value
        return json.dumps(value, ensure_ascii=False, default=str)

    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run_dir")
    known = [run for run in runs if run.settings]
    differing = (key for key in keys if len({shown(run, key) for run in known}) > 1)
    return {key: [shown(run, key) for run in runs] for key in differing}


def _remarks(run: Run) -> list[str]:
    broken = run.curves.steps_without_loss()
    if not len(broken):
        return run.warnings
    remark = f"loss not finite at step {broken[0]:,.0f}"
    if len(broken) > 1:
        remark += f" and {len(broken) - 1:,} more"
    return [remark, *run.warnings]


def render(runs: Sequence[Run]) -> str:
    """Return the HTML page, with Plotly embedded so that it needs no network."""
    plots = {key: figures.curves(runs, key) for key in figures.TITLES}
    plots |= {f"load-{index}": figures.load_map(run) for index, run in enumerate(runs)}
    plots |= {f"ranks-{index}": figures.rank_load_map(run) for index, run in enumerate(runs)}
    text = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return template.from_string(text).render(
        runs=runs,
        colour=figures.colour,
        titles={k: title for k, title in figures.TITLES.items() if plots[k] or k not in _OPTIONAL},
        plots={name: json.loads(plot.to_json()) for name, plot in plots.items() if plot},
        remarks=_remarks,
        mesh=lambda run: "\n".join(line[2:] for line in rank_tables(run.layout, run.vision_plan)),
        part_ranks=part_ranks,
        differences=_settings_that_differ(runs),
        library=get_plotlyjs(),
    )
