"""Submits a sweep's jobs to SLURM, as one job array for each set of resources.

Each job's folder records its submission in `slurm.json`. A repeated command reads that, and waits
for a job that is still in the queue where it would otherwise submit it twice.
"""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshmoe.launch.slurm import queue
from meshmoe.launch.slurm.snapshot import Snapshot
from meshmoe.launch.slurm.submit import Batch, Submitted
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import to_plain
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file, writing_to
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.run.attempt import check_folder
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.run.slurm_task import run_submitted
from meshmoe.trainer.stores import Location, reading_from
from meshmoe.trainer.sweep.jobs import Trial, folder_name
from meshmoe.trainer.sweep.monitor import describe_ending, log_submission, wait_for_jobs
from meshmoe.trainer.sweep.resources import Request, build_request

logger = logging.getLogger(__name__)


class SlurmRunner:
    """Validates jobs on the login node, submits them, and waits for them."""

    def __init__(self, sweep_folder: Location) -> None:
        # SLURM's logs and the snapshot of the code need a file system that the nodes share.
        shared = Path("runs", folder_name(str(sweep_folder))).absolute()
        if isinstance(sweep_folder, Path):
            shared = sweep_folder
        if set("%\\\n") & set(str(shared)):
            raise UserError(f"run_dir: SLURM cannot log to {shared}, which has a % or a \\ in it.")
        self._sweep_folder = sweep_folder
        self._slurm_folder = shared / "slurm"
        self._snapshot = Snapshot(self._slurm_folder)
        self._requests: dict[Location, Request] = {}  # by the job's folder
        self._submitted: dict[Location, Submitted] = {}  # likewise
        self._settings: list[SlurmConfig] = []  # a sweep over recipes may vary them between jobs

    @property
    def dry_run(self) -> bool:
        return any(settings.dry_run for settings in self._settings)

    @property
    def waits(self) -> bool:
        """Whether `run` returns only once its jobs have ended."""
        return not self.dry_run and all(settings.wait for settings in self._settings)

    def validate(self, trial: Trial, config: RunConfig, settings: SlurmConfig) -> None:
        """Check a job's config, data and folder against its allocation, and set `trial.job`."""
        self._settings.append(settings)
        request = build_request(config, settings, self._sweep_folder.name)
        corpus = open_corpus(config)
        trial.job = job = prepare_job(request.config, corpus, request.allocation)
        # Once the job has a checkpoint, the same command composes with the model's sizes and the
        # steps filled in. Fill them in now too, so that the request's digest stays the same.
        train = replace(config.train, steps=job.steps, tokens=None, epochs=None)
        config_to_submit = replace(request.config, model=job.config.model, train=train)
        self._requests[trial.folder] = request = request._replace(config=config_to_submit)
        if config.model.has_custom_code or config.callbacks:  # preparing the job has imported them
            self._snapshot.add_user_modules()

        earlier = None if self.dry_run else _last_submitted(trial.folder)
        if earlier and self._status(earlier).active:
            if earlier.digest != request.digest:
                raise UserError(
                    f"Job {earlier.job_id} is in the queue for {trial.folder}, with other settings "
                    f"than these. Run `scancel {earlier.job_id}` first, or choose another run_dir."
                )
            trial.state = "queued"
            self._submitted[trial.folder] = earlier
        else:
            start = check_folder(job, corpus)
            trial.check_start(start, explicit_precision=config.precision != "auto")

    def run(self, trials: Sequence[Trial]) -> None:
        """Submit the validated jobs that are not in the queue yet, and wait if that is asked."""
        arrays: dict[str, list[Trial]] = {}  # by their resources
        for trial in trials:
            if trial.state == "queued":
                self._log("in queue", trial)
                continue
            if not self.dry_run and (earlier := _last_submitted(trial.folder)):
                cause = describe_ending(earlier, self._status(earlier))
                logger.warning("%s is submitted again, after: %s", trial.name, cause)
            arrays.setdefault(repr(self._requests[trial.folder].parameters), []).append(trial)
        if self.dry_run:
            for array in arrays.values():
                names = ", ".join(trial.name for trial in array)
                logger.info("# For %s. Nothing was submitted.", names)
                logger.info(self._batch(array).script(len(array)))
            return
        self._submit(list(arrays.values()))
        if self.waits:
            wait_for_jobs([(trial, self._submitted[trial.folder]) for trial in trials])

    def _submit(self, arrays: list[list[Trial]]) -> None:
        for array in arrays:  # SLURM must accept all of them before anything is written or queued
            self._batch(array).check(len(array))
        # SLURM caps each array separately. If together they could pass the cap, chain them.
        cap = min(settings.array_parallelism for settings in self._settings)
        chained = sum(map(len, arrays)) > cap
        previous_id = None
        for array in arrays:
            with writing_to(self._sweep_folder):
                jobs = self._submit_array(array, after=previous_id)
            if chained:
                previous_id = jobs[0].job_id.partition("_")[0]

    def _submit_array(self, array: list[Trial], after: str | None) -> list[Submitted]:
        self._snapshot.write()
        for trial in array:
            run_folder.create(str(trial.folder))
        arguments = [self._task_argument(trial) for trial in array]
        jobs = self._batch(array, after).submit(run_submitted, arguments)
        for trial, job in zip(array, jobs, strict=True):
            trial.state = "queued"
            self._submitted[trial.folder] = job
            self._log("submitted", trial)
            record = job._replace(digest=self._requests[trial.folder].digest)._asdict()
            content = json.dumps(record).encode() + b"\n"
            replace_file(trial.folder / run_folder.SUBMITTED, content)
        return jobs

    def _batch(self, array: list[Trial], after: str | None = None) -> Batch:
        """Return the array's batch job, which starts once the job with the id `after` has ended."""
        parameters = dict(self._requests[array[0].folder].parameters)
        if after is not None:
            flags = parameters["additional_parameters"]
            dependency = f"afterany:{after}"
            if flags.get("dependency"):
                dependency = f"{flags['dependency']},{dependency}"
            parameters["additional_parameters"] = flags | {"dependency": dependency}
        return Batch(self._slurm_folder, self._snapshot.folder, parameters)

    def _task_argument(self, trial: Trial) -> dict[str, Any]:
        config = to_plain(self._requests[trial.folder].config)
        return {"config": config, "working_folder": str(Path.cwd())}

    def _log(self, verb: str, trial: Trial) -> None:
        allocation = self._requests[trial.folder].allocation
        log_submission(verb, trial.name, self._submitted[trial.folder], allocation)

    @functools.cached_property
    def _queue(self) -> dict[str, queue.Status]:
        """The queue as it was when first needed. One squeue call serves all jobs."""
        return queue.my_jobs()

    def _status(self, job: Submitted) -> queue.Status:
        return self._queue.get(job.job_id, queue.PURGED)


def _last_submitted(folder: Location) -> Submitted | None:
    try:
        with reading_from(record := folder / run_folder.SUBMITTED):
            return Submitted(**json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
