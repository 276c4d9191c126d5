"""Writes batch scripts and submits them, through submitit."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import submitit

from meshmoe.launch.rank import LaunchError
from meshmoe.launch.slurm import queue


class Submitted(NamedTuple):
    """A submitted job. The field names are those of `slurm.json` in the run's folder."""

    job_id: str
    log: str
    digest: str = ""  # a hash of the job's config and resources


class Batch:
    """One job, or a job array whose jobs all request the same resources."""

    def __init__(self, folder: Path, code: Path, parameters: Mapping[str, Any]) -> None:
        """Set up jobs that log to `folder` and import from the snapshot in `code`.

        `parameters` are those of submitit's `SlurmExecutor`.
        """
        parameters = dict(parameters)
        # submitit's srun line gives each task a separate log, among which one rank's error would
        # be hard to find. This one replaces it.
        srun = [
            "srun",
            "--kill-on-bad-exit=1",  # or the other ranks would wait for a dead one
            f"--cpus-per-task={parameters['cpus_per_task']}",  # SLURM 22 does not pass it on
            "--export=ALL",  # under a site's --export=NONE, tasks would miss the setup lines
            *parameters.pop("srun_args"),
        ]
        parameters["setup"] = [
            *parameters["setup"],
            f'export PYTHONPATH={shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            "export SUBMITIT_LOG_LEVEL=WARNING",
            "trap : USR2",  # or `scancel --full` would end this shell, and the job with it
        ]
        # -P keeps the working directory off sys.path, where it would come before the snapshot.
        self._executor = _Executor(folder, python=shlex.join([*srun, sys.executable, "-P"]))
        self._executor.update_parameters(use_srun=False, stderr_to_stdout=True, **parameters)

    def script(self, num_jobs: int) -> str:
        """Return the batch script that `submit` would use for this many jobs."""
        return self._executor.script(num_jobs)

    def check(self, num_jobs: int) -> None:
        """Ask SLURM whether it would accept the script, and raise `LaunchError` if not."""
        with _without_job_variables():
            queue.run_command("sbatch", "--test-only", stdin=self.script(num_jobs))

    def submit(self, task: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Submitted]:
        """Submit a job for each argument. Every task of that job calls `task` with it."""
        try:
            with _without_job_variables():
                jobs = self._executor.map_array(task, arguments)
        except RuntimeError as error:
            raise LaunchError(f"SLURM refuses: {str(error).strip()}") from None
        return [Submitted(job.job_id, str(job.paths.stdout)) for job in jobs]


class _Executor(submitit.SlurmExecutor):
    """submitit's executor, which can also render its script on a machine without SLURM."""

    @classmethod
    def affinity(cls) -> int:
        return 2  # the base class returns -1 where srun is missing, and its constructor then raises

    def script(self, num_jobs: int) -> str:
        saved = self.parameters
        self.parameters = saved | {"map_count": num_jobs if num_jobs > 1 else None}
        try:
            return self._make_submission_file_text(self._submitit_command_str, "")
        finally:
            self.parameters = saved


@contextlib.contextmanager
def _without_job_variables() -> Iterator[None]:
    """Hide the variables of a job that we are inside, as the new job's srun would obey them."""
    hidden = {}
    if "SLURM_JOB_ID" in os.environ:
        names = [name for name in os.environ if name.startswith("SLURM_") and "CONF" not in name]
        hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
