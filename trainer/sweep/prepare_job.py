"""Runs `meshmoe prepare` as a SLURM array, with a job for each task that is not done.

The corpus's folder records the submitted jobs. A repeated command waits for those that are still
in the queue, and submits only the tasks that have failed.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.slurm import queue
from meshmoe.launch.slurm.snapshot import Snapshot
from meshmoe.launch.slurm.submit import Batch, Submitted
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.data.prepare import run
from meshmoe.trainer.data.prepare.folder import WORK, Folder
from meshmoe.trainer.data.prepare.parts import Task, tasks_of
from meshmoe.trainer.data.prepare.progress import Progress
from meshmoe.trainer.data.prepare.recipe import Recipe
from meshmoe.trainer.data.prepared import Manifest
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.sweep.monitor import describe_ending, poll_queue, wait_for_result
from meshmoe.trainer.sweep.prepare_task import Submission, run_submitted
from meshmoe.trainer.sweep.resources import build_request

logger = logging.getLogger(__name__)

_SUBMITTED = f"{WORK}/{run_folder.SUBMITTED}"


def submit_prepare(
    recipe: Recipe,
    folder: Folder,
    slurm: SlurmConfig,
    total: int,
    task_command: Callable[[int], Callable[[], int]],
) -> Manifest | None:
    """Submit the unfinished ones of `total` tasks. Return the manifest, if it waits for them.

    `task_command` returns, for a task's number, a function that can be pickled and runs that task.
    """
    parameters = _parameters(slurm)
    progress = Progress(folder, recipe, by_tasks=True)
    if manifest := run.already_prepared(progress):
        return manifest
    run.try_first_batch(recipe)
    run.note_idle_tasks(recipe, total)
    unfinished = progress.unfinished(recipe.parts)
    jobs = {} if slurm.dry_run else _jobs_in_queue(folder, total)
    if jobs:
        logger.info(f"in queue {run.name_tasks(jobs)}")
    queued = {part.index for number in jobs for part in Task(number, total).select(recipe.parts)}
    unfinished = [(part, record) for part, record in unfinished if part.index not in queued]
    submissions = {}
    for number in tasks_of([part for part, _ in unfinished], recipe.parts, total):
        parts = Task(number, total).select(recipe.parts)
        indices = range(parts[0].index, parts[-1].index + 1)
        submissions[number] = Submission(task_command(number), str(folder), indices)

    if submissions or slurm.dry_run:
        with _new_batch(parameters) as (batch, snapshot):
            if slurm.dry_run:
                logger.info("# Nothing was submitted.\n%s", batch.script(len(submissions)))
                return None
            batch.check(len(submissions))
            folder.require_writable()
            progress.claim()  # which pins a dataset's commit for all tasks
            progress.rewind(unfinished)
            snapshot.write()
            submitted = batch.submit(run_submitted, list(submissions.values()))
        array, cores = submitted[0].job_id.partition("_")[0], slurm.cpus_per_task
        tasks = f"{run.name_tasks(submissions)} of {total}"
        logger.info(f"submitted job {array}: {tasks}, with {cores} cores for each")
        logger.info(f"{'':<9} logs in {snapshot.folder.parent}")
        jobs = dict(sorted([*jobs.items(), *zip(submissions, submitted, strict=True)]))
        folder.write(_SUBMITTED, json.dumps({"tasks": total, "jobs": jobs}).encode())
    if jobs and not slurm.wait:
        return None
    _wait(progress, jobs, total)
    return run.finish(progress, total)


@contextlib.contextmanager
def _new_batch(parameters: dict[str, Any]) -> Iterator[tuple[Batch, Snapshot]]:
    """Yield a batch job and its code, in a new folder under `runs/` that is kept if it is used."""
    logs = run_folder.create_new("_prepare")
    snapshot = Snapshot(logs)
    try:
        yield Batch(logs, snapshot.folder, parameters), snapshot
    finally:
        with contextlib.suppress(OSError):
            logs.rmdir()


def _parameters(slurm: SlurmConfig) -> dict[str, Any]:
    """Return submitit's parameters for a job of one process on CPUs."""
    rank = rank_from_environment()
    if rank is not None and rank.world_size > 1:
        raise UserError("hydra/launcher=slurm starts the tasks itself. Drop it, or the launcher.")
    if slurm.nodes != 1:
        raise UserError(f"{PREFIX}nodes has no effect: a task runs on one node. Raise --tasks.")
    config = RunConfig(device="cpu")
    config = replace(config, parallel=replace(config.parallel, world_size=1))
    return build_request(config, slurm, "prepare").parameters


def _jobs_in_queue(folder: Folder, total: int) -> dict[int, Submitted]:
    """Return the jobs of an earlier command that are running or may still run, by task."""
    (content,) = folder.read([_SUBMITTED])
    try:
        record = json.loads(content or "")
        earlier_total = record["tasks"]
        jobs = {int(number): Submitted(*job) for number, job in record["jobs"].items()}
    except (ValueError, KeyError, TypeError):
        return {}
    statuses = queue.my_jobs()
    jobs = {n: job for n, job in jobs.items() if statuses.get(job.job_id, queue.PURGED).active}
    if jobs and earlier_total != total:
        arrays = " ".join(sorted({job.job_id.partition("_")[0] for job in jobs.values()}))
        raise UserError(
            f"Jobs for {folder} are in the queue, with --tasks {earlier_total}. Give that number, "
            f"or run `scancel {arrays}` first."
        )
    return jobs


def _wait(progress: Progress, jobs: dict[int, Submitted], total: int) -> None:
    """Wait until all jobs have ended, and raise the first one's error if any has failed."""
    if not jobs:
        return
    logger.info("Waiting. Ctrl-C stops waiting, and the jobs keep running.")
    ended: dict[int, queue.Status] = {}
    for statuses in poll_queue():
        now = {number: statuses.get(job.job_id, queue.PURGED) for number, job in jobs.items()}
        now = {number: status for number, status in now.items() if not status.active}
        if len(now) > len(ended):
            logger.info(f"ended    {len(now)} of {len(jobs)} jobs")
        ended = now | {n: status for n, status in ended.items() if now.get(n) == queue.PURGED}
        if len(ended) == len(jobs):
            break

    def failed_tasks() -> list[int]:
        parts = progress.recipe.parts
        unfinished = [part for part, _ in progress.unfinished(parts)]
        return [] if progress.finished() else tasks_of(unfinished, parts, total)

    worst = next((one for one in ended.values() if one.state != "COMPLETED"), queue.PURGED)
    if not wait_for_result(lambda: not failed_tasks(), worst) and (failed := failed_tasks()):
        first = next((number for number in failed if number in jobs), None)
        cause = (
            "" if first is None else f"Task {first}: {describe_ending(jobs[first], ended[first])}\n"
        )
        raise UserError(
            f"{cause}Of {total} tasks, {len(failed)} did not finish. The same command submits only "
            f"{run.name_tasks(failed)} again."
        )
