"""Has Hydra's sweeper and launcher turn one command line into batches of jobs."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from omegaconf import DictConfig

from meshmoe.trainer.compose.app import App
from meshmoe.trainer.compose.limits import require_few_jobs
from meshmoe.trainer.compose.overrides import quote
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import key_value
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import SWEPT


@dataclass(frozen=True)
class Point:
    """One job as the sweeper proposes it."""

    swept: dict[str, str]
    # Takes the job's folder once that is known, and the keys to reset. Raises the job's refusal.
    settings: Callable[[str | None, Collection[str]], tuple[RunConfig, SlurmConfig | None]]


def _parsed(overrides: Sequence[str]) -> dict[str, Override]:
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    return {override.get_key_element().lstrip("+"): override for override in parsed}


def _as_text(override: Override) -> str:
    value = override._value
    if isinstance(value, QuotedString):
        return value.text
    return override.get_value_element_as_str().replace("'", "")


class Multirun:
    def __init__(self, app: App) -> None:
        self._app = app
        with app.translated():
            composed = app.composed()
            sweeper = composed.hydra.sweeper
            presets = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
            overrides = _parsed([*presets, *composed.hydra.overrides.task])
            self.swept = sorted(key for key, one in overrides.items() if one.is_sweep_override())
            # A search proposes jobs from earlier results. A grid knows them all from the start.
            self.searches = not sweeper._target_.endswith(".BasicSweeper")
            require_few_jobs(overrides.values(), sweeper.get("n_trials"))
            folder = composed.run_dir or composed.hydra.sweep.dir
        self.folder = key_value("run_dir", folder or None)
        self._naming = set(self.swept)
        if self.folder is not None and app.args.multirun:
            # A sweep that is narrowed to one value of a key must find that job's folder again.
            with contextlib.suppress(OSError, ValueError):
                self._naming |= overrides.keys() & Path(self.folder, SWEPT).read_text().split()
        if self.searches and not self.swept and not sweeper.get("custom_search_space"):
            raise UserError("The sweeper has nothing to search. Add 'KEY=interval(LOW,HIGH)'.")
        if not self.searches and sweeper.max_batch_size is not None:
            raise UserError(
                "hydra.sweeper.max_batch_size would start jobs before all are checked. "
                "hydra.launcher.array_parallelism caps how many run at once under SLURM."
            )

    def run(self, folder: Path, batch: Callable[[list[Point]], list[float | None]]) -> None:
        """`batch` returns each job's loss, or None."""

        def task(configs: list[DictConfig]) -> list[float | None]:
            return batch([self._point(composed) for composed in configs])

        # The table tells of failed trials, and in better words.
        for name in ("hydra_plugins.hydra_optuna_sweeper", "optuna.storages._in_memory"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with tempfile.TemporaryDirectory() as aside:
            # A search leaves its result there. A grid writes only a config, before any check.
            kept = str(folder).replace("${", "\\${") if self.searches else aside
            self._app.multirun(task, f"hydra.sweep.dir={quote(kept)}")

    def _point(self, composed: DictConfig) -> Point:
        overrides = _parsed(composed.hydra.overrides.task)
        # A custom search space adds keys that no override of the user's names.
        typed = _parsed(self._app.overrides).keys() - self._naming
        keys = sorted(overrides.keys() - typed if self.searches else self._naming)
        swept = {key: _as_text(overrides[key]) for key in keys}
        app = self._app
        return Point(swept, lambda *job: (app.typed(composed, *job), app.slurm(composed)))
