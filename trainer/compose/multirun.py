"""Expands one command line into a sweep's jobs, with Hydra's grid sweeper or with Optuna's.

This is the Hydra side of `trainer/sweep`: `Multirun` implements its `Sweeper` protocol.
"""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Collection, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from omegaconf import DictConfig

from meshmoe.trainer.compose.app import App
from meshmoe.trainer.compose.limits import require_few_jobs
from meshmoe.trainer.compose.overrides import quote
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import validate_key
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import SWEPT
from meshmoe.trainer.stores import Location, absolute, reading_from
from meshmoe.trainer.sweep.jobs import Proposal

# These log a failed trial, which the sweep's table reports more clearly.
_OPTUNA_LOGGERS = "hydra_plugins.hydra_optuna_sweeper", "optuna.storages._in_memory"


class Multirun:
    """The jobs that a command line describes. Without `-m` there is exactly one."""

    def __init__(self, app: App) -> None:
        self._app = app
        with app.translating_errors():
            composed = app.composed()
            sweeper = composed.hydra.sweeper
            from_recipe = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
            overrides = _parse([*from_recipe, *composed.hydra.overrides.task])
            self.swept_keys = sorted(key for key, o in overrides.items() if o.is_sweep_override())
            self.is_search = not sweeper._target_.endswith(".BasicSweeper")
            require_few_jobs(overrides.values(), sweeper.get("n_trials"))
            folder = composed.run_dir or composed.hydra.sweep.dir
        self.folder: str | None = validate_key("run_dir", folder or None)

        self._name_keys = set(self.swept_keys)  # the keys that appear in a job's name
        if self.folder is not None and app.args.multirun:
            # A sweep that is narrowed to one value of a key must still find that job's folder.
            record = absolute(self.folder, "run_dir") / SWEPT
            with contextlib.suppress(OSError, ValueError), reading_from(record):
                swept_before = record.read_text().split()
                self._name_keys |= overrides.keys() & swept_before

        if self.is_search and not self.swept_keys and not sweeper.get("custom_search_space"):
            raise UserError("The sweeper has nothing to search. Add 'KEY=interval(LOW,HIGH)'.")
        if not self.is_search and sweeper.max_batch_size is not None:
            raise UserError(
                "hydra.sweeper.max_batch_size would start jobs before all are checked. "
                "hydra.launcher.array_parallelism caps how many run at once under SLURM."
            )

    def run(
        self, folder: Location, run_batch: Callable[[list[Proposal]], list[float | None]]
    ) -> None:
        """Run Hydra's sweeper, and call `run_batch` with each batch of jobs that it proposes."""

        def task(configs: list[DictConfig]) -> list[float | None]:
            return run_batch([self._proposal(composed) for composed in configs])

        for name in _OPTUNA_LOGGERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with tempfile.TemporaryDirectory() as temporary:
            # A search writes its best trial to hydra.sweep.dir. A grid only writes a config there,
            # before any job is validated, and a refused sweep should leave no files.
            sweep_dir = str(folder).replace("${", "\\${") if self.is_search else temporary
            self._app.multirun(task, f"hydra.sweep.dir={quote(sweep_dir)}")

    def _proposal(self, composed: DictConfig) -> Proposal:
        app = self._app
        overrides = _parse(composed.hydra.overrides.task)
        keys = self._name_keys
        if self.is_search:  # a custom search space adds keys that the command line does not name
            constant = _parse(app.overrides).keys() - self._name_keys
            keys = overrides.keys() - constant

        def resolve(
            job_dir: str | None, reset: Collection[str]
        ) -> tuple[RunConfig, SlurmConfig | None]:
            return app.job_config(composed, job_dir, reset), app.job_slurm_config(composed)

        return Proposal({key: _value_text(overrides[key]) for key in sorted(keys)}, resolve)


def _parse(overrides: Sequence[str]) -> dict[str, Override]:
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    return {override.get_key_element().lstrip("+"): override for override in parsed}


def _value_text(override: Override) -> str:
    """Return an override's value without quotes, for a job's name."""
    value = override._value
    if isinstance(value, QuotedString):
        return value.text
    return override.get_value_element_as_str().replace("'", "")
