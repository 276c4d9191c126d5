"""Runs a sweep: validates a batch of jobs, runs those that have not finished, and prints a summary.

A grid is one batch, so all of its jobs are validated before the first starts, and one invalid job
refuses the sweep. A search proposes each batch from the earlier losses, and an invalid job is only
a failed trial. Progress is read from the jobs' folders, so the same command continues a sweep.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import RankFailure
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.ranks import preload_for_ranks
from meshmoe.trainer.errors import NoEffectError, UserError, listed
from meshmoe.trainer.files import replace_file
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.run.attempt import check_folder, supervise
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.stores import Location, absolute, locate
from meshmoe.trainer.sweep.jobs import Proposal, Trial, job_name, with_job_folder
from meshmoe.trainer.sweep.slurm import SlurmRunner
from meshmoe.trainer.sweep.summary import summary_lines

logger = logging.getLogger(__name__)

_MAX_IDENTICAL_ERRORS = 4  # a search gives up if more of its first trials fail in the same way
_MAX_LISTED = 3  # errors in a refusal, and jobs for each error


class Sweeper(Protocol):
    """The source of a sweep's jobs. `compose/multirun.py` implements it with Hydra."""

    folder: str | None  # the user's run_dir
    swept_keys: list[str]
    is_search: bool  # whether jobs are proposed from earlier results, and not from a grid

    def run(
        self, folder: Location, run_batch: Callable[[list[Proposal]], list[float | None]]
    ) -> None:
        """Call `run_batch` with each batch. It returns each job's loss, or None if it has none."""


def run_sweep(sweeper: Sweeper) -> None:
    """Run or submit all of a sweep's jobs. Raise `UserError` at the end if any has failed."""
    rank = rank_from_environment()
    if rank is not None and rank.world_size > 1:
        raise UserError(
            "A sweep or a submission starts each job's ranks itself, and a launcher started these. "
            "Run the command without srun or torchrun."
        )
    requested, created = absolute(sweeper.folder or "runs", "run_dir"), list[Location]()
    if isinstance(requested, Path):
        created += [path for path in (requested, *requested.parents) if not path.exists()]
    suffix = "_sweep" if sweeper.swept_keys or sweeper.is_search else ""
    folder = run_folder.create(sweeper.folder, suffix)
    if sweeper.folder is None:
        created.insert(0, folder)

    sweep = _Sweep(folder, is_search=sweeper.is_search)
    try:
        sweeper.run(folder, sweep.run_batch)
    except ValueError as error:
        # Optuna raises this for bad settings, and at the end if no trial has succeeded.
        if not sweeper.is_search or any(trial.loss is not None for trial in sweep.trials.values()):
            raise
        if not sweep.trials:
            raise UserError(f"hydra.sweeper: {error}") from None
    finally:
        sweep.log_summary()
        for path in created:
            with contextlib.suppress(OSError):  # it is empty only after a refusal or a dry run
                path.rmdir()
    if failed := [trial.name for trial in sweep.trials.values() if trial.state == "failed"]:
        raise UserError(f"{len(failed)} of {len(sweep.trials)} jobs failed: {'; '.join(failed)}")


class _Sweep:
    """The state of a sweep across its batches."""

    def __init__(self, folder: Location, *, is_search: bool) -> None:
        self._folder = folder
        self._is_search = is_search
        self._slurm: SlurmRunner | None = None  # created for the first job that needs it
        self.trials: dict[str, Trial] = {}  # by name, once their batch has been validated

    def run_batch(self, proposals: list[Proposal]) -> list[float | None]:
        """Validate and run the jobs that are new, and return the loss of every proposal."""
        names = [job_name(proposal.swept) or self._folder.name for proposal in proposals]
        pairs = zip(names, proposals, strict=True)
        new = {name: proposal for name, proposal in pairs if name not in self.trials}
        local, on_slurm = self._validate_batch(new)
        try:
            pending = [trial for trial in (*local, *on_slurm) if not _skip_if_finished(trial)]
            if on_slurm and self._slurm:
                self._slurm.run(pending)
            else:
                _run_locally(pending)
        finally:
            self._record_swept_keys(proposals[0])
        if self._is_search and self._slurm and self._slurm.dry_run:
            raise SystemExit(0)  # without results, the search cannot propose another batch
        return [self.trials[name].loss for name in names]

    def log_summary(self) -> None:
        if self._slurm and self._slurm.dry_run:
            return
        detached = self._slurm is not None and not self._slurm.waits
        if lines := summary_lines(list(self.trials.values()), self._folder, detached=detached):
            logger.info("\n".join(lines))

    def _validate_batch(self, proposals: dict[str, Proposal]) -> tuple[list[Trial], list[Trial]]:
        """Add a trial for each proposal. Return the valid ones: the local ones, and SLURM's."""
        trials = {name: Trial(name) for name in proposals}
        local: list[Trial] = []
        on_slurm: list[Trial] = []
        refusals: dict[str, list[str]] = {}  # the jobs' names, by error message
        for name, trial in trials.items():
            try:
                uses_slurm = self._validate(trial, proposals[name])
            except UserError as error:
                earlier_errors = [earlier.error for earlier in self.trials.values()]
                if earlier_errors == [str(error)] * _MAX_IDENTICAL_ERRORS:
                    self.trials.clear()
                    raise  # every trial has hit this error, so the searched values are not at fault
                if self._is_search:
                    trial.fail(str(error))
                else:
                    refusals.setdefault(str(error), []).append(name)
                continue
            if uses_slurm:
                on_slurm.append(trial)
            else:
                local.append(trial)

        if refusals:
            raise UserError(_describe_refusals(refusals, len(trials)))
        if not self._is_search:
            _refuse_keys_unused_by_all(list(trials.values()))
        if local and on_slurm:
            raise UserError("Some of the jobs choose hydra/launcher=slurm and some do not.")
        if self._is_search and self._slurm and not self._slurm.waits and not self._slurm.dry_run:
            raise UserError("A search needs each result: leave hydra.launcher.wait at true.")
        self.trials |= trials
        return local, on_slurm

    def _validate(self, trial: Trial, proposal: Proposal) -> bool:
        """Validate a job, resetting the keys that it does not use. Return whether it uses SLURM."""
        while True:
            try:
                return self._validate_once(trial, proposal)
            except NoEffectError as error:
                if not proposal.swept or error.key in trial.unused_keys:
                    raise
                trial.unused_keys[error.key] = str(error)

    def _validate_once(self, trial: Trial, proposal: Proposal) -> bool:
        config, slurm = proposal.resolve(None, trial.unused_keys)
        config = with_job_folder(config, proposal.swept, self._folder)
        if proposal.swept and history.saved_steps(locate(str(config.run_dir))):
            # The job has a checkpoint, from which some of its defaults come.
            config, _ = proposal.resolve(config.run_dir, trial.unused_keys)
            config = with_job_folder(config, proposal.swept, self._folder)
        if slurm is None:
            _validate_locally(trial, config)
            return False
        self._slurm = self._slurm or SlurmRunner(self._folder)
        self._slurm.validate(trial, config, slurm)
        return True

    def _record_swept_keys(self, proposal: Proposal) -> None:
        """Save the keys in the jobs' names, so that a narrower sweep later uses the same names."""
        folders = [trial.folder for trial in self.trials.values() if trial.job]
        if proposal.swept and any(f.parent == self._folder and f.exists() for f in folders):
            with contextlib.suppress(OSError):
                keys = "\n".join([*proposal.swept, ""])
                replace_file(self._folder / run_folder.SWEPT, keys.encode())


def _validate_locally(trial: Trial, config: RunConfig) -> None:
    """Check a job's config, data, memory and folder on this machine, and set `trial.job`."""
    if config.device == "cpu":
        preload_for_ranks(2)  # every job runs in child processes, even with a single rank
    from meshmoe.trainer.engine.out_of_memory import require_host_memory

    corpus = open_corpus(config)
    trial.job = job = prepare_job(config, corpus)
    require_host_memory(job, job.world_size)
    trial.check_start(check_folder(job, corpus), explicit_precision=config.precision != "auto")


def _run_locally(trials: Sequence[Trial]) -> None:
    """Run the jobs one after another. A failure ends one job, and a stop signal ends the sweep."""
    for number, trial in enumerate(trials, 1):
        assert trial.job is not None
        logger.info("\njob %d of %d: %s", number, len(trials), trial.name)
        trial.state = "stopped"  # unless it finishes or fails below
        try:
            # In new processes, so that a crash costs one job and no job inherits another's memory.
            ending = supervise(trial.job, isolated=True)
        except RankFailure as failure:
            trial.fail(str(failure))
            continue
        trial.read_result()
        if ending.stop_signal:
            raise SystemExit(128 + ending.stop_signal)


def _skip_if_finished(trial: Trial) -> bool:
    """If an earlier command has finished the job, take its result and return True."""
    if trial.state != "not started" or not trial.read_result():
        return False
    logger.info("has run already: %s", trial.name)
    for warning in trial.warnings:
        logger.warning(warning)
    return True


def _refuse_keys_unused_by_all(trials: list[Trial]) -> None:
    for key, message in trials[0].unused_keys.items():
        if all(key in trial.unused_keys for trial in trials):
            raise UserError(message)


def _describe_refusals(refusals: dict[str, list[str]], num_jobs: int) -> str:
    num_refused = sum(map(len, refusals.values()))
    if num_refused == num_jobs and len(refusals) == 1:  # the swept values are not the cause
        return next(iter(refusals))
    lines = [f"No job was started: {num_refused} of {num_jobs} are refused."]
    for error, names in list(refusals.items())[:_MAX_LISTED]:
        jobs = listed(names[:_MAX_LISTED])
        if len(names) > _MAX_LISTED:
            jobs += f" and {len(names) - _MAX_LISTED} more"
        lines += [f"{jobs}:", error]
    return "\n".join(lines)
