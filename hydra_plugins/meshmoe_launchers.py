"""meshmoe's Hydra launchers, which hand a sweep's composed configs over to meshmoe.

Hydra's launchers call the task function once for each job, on the machine where that job runs.
These call it once for a batch of jobs. meshmoe can then validate every job before any starts, and
a SLURM job does not compose its config again from files that may have changed while it was queued.

Every Hydra application in the environment imports this file, so it imports nothing but Hydra.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class LocalLauncher(Launcher):
    """`hydra/launcher=basic`: the jobs run on this machine."""

    def __init__(self, **settings: Any) -> None:
        """Ignore the settings. They are read from each job's config, as recipes may vary them."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._loader = hydra_context.config_loader
        self._task = task_function
        self._config = config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        """Compose a batch of jobs, run them, and return their losses to the sweeper."""
        configs = [self._loader.load_sweep_config(self._config, list(job)) for job in job_overrides]
        losses = self._task(configs)
        # A failed job is COMPLETED with a loss of None. At FAILED the sweeper would stop the rest.
        return [
            JobReturn(overrides, config, status=JobStatus.COMPLETED, _return_value=loss)
            for overrides, config, loss in zip(job_overrides, configs, losses, strict=True)
        ]


class SlurmLauncher(LocalLauncher):
    """`hydra/launcher=slurm`: a marker. meshmoe submits the jobs whose configs name this class."""
