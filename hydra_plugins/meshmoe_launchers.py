"""meshmoe's Hydra launchers. Every Hydra application imports this file, so it imports only Hydra.

Hydra's own launchers call the task once for each job, where that job runs. These hand it a whole
batch of composed configs, so that all are checked before any starts, and none is composed again
after the queue.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class LocalLauncher(Launcher):
    def __init__(self, **settings: Any) -> None:
        """Each job's own config has the settings: a sweep over recipes may vary them."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._loader, self._task, self._config = hydra_context.config_loader, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        """A job that failed returns None. Were it marked so, the sweeper would stop the rest."""
        configs = [self._loader.load_sweep_config(self._config, list(one)) for one in job_overrides]
        return [
            JobReturn(overrides, config, status=JobStatus.COMPLETED, _return_value=loss)
            for overrides, config, loss in zip(
                job_overrides, configs, self._task(configs), strict=True
            )
        ]


class SlurmLauncher(LocalLauncher):
    """The task submits the jobs whose configs name this one."""
