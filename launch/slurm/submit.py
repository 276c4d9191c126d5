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
    job_id: str
    log: str
    digest: str = ""  # of its settings


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # so that a laptop can show the script

    def script(self, jobs: int) -> str:
        kept = self.parameters
        self.parameters = kept | {"map_count": jobs if jobs > 1 else None}
        try:
            return self._make_submission_file_text(self._submitit_command_str, "")
        finally:
            self.parameters = kept


class Batch:
    """One job, or an array of jobs that ask for the same."""

    def __init__(self, folder: Path, code: Path, parameters: Mapping[str, Any]) -> None:
        """`parameters` are those of submitit's `SlurmExecutor`. Logs go to `folder`."""
        parameters = dict(parameters)
        # Our own srun line: submitit's gives each task a log, and a rank's error would be lost
        # among them. Without --kill-on-bad-exit the others would wait for a dead rank, and a
        # site's --export=NONE would keep the snapshot and the set-up lines from the tasks.
        cores = f"--cpus-per-task={parameters['cpus_per_task']}"  # SLURM 22 does not pass it on
        srun = ["srun", "--kill-on-bad-exit=1", cores, "--export=ALL", *parameters.pop("srun_args")]
        parameters["setup"] = [
            *parameters["setup"],
            f'export PYTHONPATH={shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            "export SUBMITIT_LOG_LEVEL=WARNING",
            "trap : USR2",  # `scancel --full` would end this shell, and the job with it
        ]
        # -P: the working folder may be the checkout, and would come before the snapshot.
        self._executor = _Executor(folder, python=shlex.join([*srun, sys.executable, "-P"]))
        self._executor.update_parameters(use_srun=False, stderr_to_stdout=True, **parameters)

    def script(self, jobs: int) -> str:
        return self._executor.script(jobs)

    def check(self, jobs: int) -> None:
        with _outside_any_job():
            queue.ask("sbatch", "--test-only", text=self.script(jobs))

    def submit(self, task: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Submitted]:
        """Every task of a job calls `task` with that job's argument."""
        try:
            with _outside_any_job():
                jobs = self._executor.map_array(task, arguments)
        except RuntimeError as error:
            raise LaunchError(f"SLURM refuses: {str(error).strip()}") from None
        return [Submitted(job.job_id, str(job.paths.stdout)) for job in jobs]


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """From a shell inside a job, that job's variables would steer the new one's srun."""
    names = [name for name in os.environ if name.startswith("SLURM_") and "CONF" not in name]
    hidden = {name: os.environ.pop(name) for name in names} if "SLURM_JOB_ID" in names else {}
    try:
        yield
    finally:
        os.environ.update(hidden)
