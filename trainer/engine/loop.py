"""The training loop: a generator of step results, for the caller to log and evaluate between."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.profiler import record_function

from meshmoe.launch.watchdog import note_progress, note_step
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.arrays import DamagedData
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.loader import Batch, Loader, prefetch
from meshmoe.trainer.data.mixture import Mixture, Position
from meshmoe.trainer.data.read_ahead import ReadAhead
from meshmoe.trainer.engine.ahead import Lookahead
from meshmoe.trainer.engine.step import Outcome, PendingOutcome, StepImages, Stepper
from meshmoe.trainer.engine.vote import StopVote
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.profile import STEP
from meshmoe.trainer.optim.schedule import lr_factor

AFTER_DIVERGING = (
    "Try a wider precision, or in a new run_dir a lower optimizer.lr or a longer "
    "schedule.warmup_steps. checkpoint.resume_from starts that from an earlier checkpoint."
)


@dataclass
class Run:
    """All that one rank needs to train."""

    job: Job
    corpus: Corpus
    loader: Loader
    stepper: Stepper
    start: Position
    stop_tokens: frozenset[int] = frozenset()  # the end tokens that the model has been trained on

    def batch_size(self, step: int) -> int:
        """Return the global batch size of a step."""
        return self.job.config.train.batch_sizes.at(step)

    def batches(self, step: int) -> list[Batch]:
        """Read this rank's micro-batches of a step."""
        loader = replace(self.loader, global_batch_size=self.batch_size(step))
        return loader.training(*self._place(step))

    def images(self, step: int) -> StepImages:
        """Read and decode the images of a step that this rank encodes."""
        if not self.job.config.model.vision:
            return StepImages()
        mixture, first, seed = self._place(step)
        images = mixture.draw_images(first + np.arange(size := self.batch_size(step)), seed)
        return self.stepper.load_images(images, self.loader.to_device, size)

    def inputs(self, step: int) -> tuple[list[Batch], StepImages]:
        return self.batches(step), self.images(step)

    def prefetch(self, step: int) -> None:
        """Start to fetch what `inputs` reads from remote sources."""
        (mixture, first, seed), size = self._place(step), self.batch_size(step)
        replace(self.loader, global_batch_size=size).prefetch(mixture, first, seed)
        if self.job.config.model.vision:
            self.stepper.prefetch_images(mixture.draw_images(first + np.arange(size), seed), size)

    def _place(self, step: int) -> tuple[Mixture, int, int | None]:
        """Return the training samples, the position of a step's first, and the shuffle's seed."""
        config = self.job.config
        first = self.start.first_sample(step, config.train.batch_sizes)
        seed = config.seed if config.data.shuffle else None
        return self.corpus.train.with_offsets(self.start.source_offsets), first, seed

    def check_evaluation(self, step: int) -> None:
        """Verify this step's evaluation data early, while the ranks can still agree to save."""
        for samples in self.corpus.evaluation.values() if self.job.evaluates_at(step) else []:
            on_host = replace(self.loader, device=torch.device("cpu"))
            for _, images in on_host.evaluation_batches(samples, self.job.config.eval.batches):
                self.stepper.prefetch_images(images)
                self.stepper.load_images(images, on_host.to_device)
                note_progress()

    def lr(self, step: int) -> float:
        """Return the learning rate of a step."""
        config, offset = self.job.config, self.start.ramp_offset
        now, end = (config.train.batch_sizes.full_steps(n, offset) for n in (step, self.job.steps))
        return config.optimizer.lr * lr_factor(config.schedule, now, end)


@dataclass(frozen=True)
class StepResult:
    """What the loop yields for each step."""

    step: int  # from 1
    lr: float
    outcome: Outcome
    seconds: float
    stop_signal: int = 0  # if not 0, the ranks have agreed that this step is the last
    fatal: bool = False  # the run fails after this step
    stop_reason: str | None = None  # if set, the ranks have agreed on a callback's request to stop

    @property
    def stops(self) -> bool:
        """Whether the run stops after this step, although it may have more."""
        return bool(self.stop_signal or self.stop_reason)

    @property
    def diverged(self) -> bool:
        """Whether the loss or the gradient was not finite, other than by an fp16 overflow."""
        return self.outcome.skipped and not self.outcome.overflowed


def train(run: Run, vote: StopVote | None = None) -> Generator[StepResult, None, None]:
    """Train, and yield every step's result in order.

    The host runs ahead of the device, so results come in bursts. The model is as a step left it
    only if `job.pauses_at` that step, or the step has a stop signal.
    """
    limit, failures = min(run.job.config.train.max_skipped_steps, run.job.steps), 0
    for result in _results(run, vote):
        if not result.outcome.skipped:
            failures = 0
        elif result.diverged:
            failures += 1
        yield replace(result, fatal=failures >= limit)
        if failures >= limit:
            raise UserError(
                f"Stopped at step {result.step}: the loss or the gradient norm was not finite for "
                f"{limit} steps in a row (train.max_skipped_steps). {AFTER_DIVERGING}"
            )


def _cast(vote: StopVote, reads: list[Future]) -> Callable[[], int]:
    """Vote on stopping after this step. A rank whose prefetch found damaged data asks to stop."""
    for read in reads:
        if isinstance(error := read.exception(), DamagedData):
            vote.report(str(error))
    return vote.cast()


def _results(run: Run, vote: StopVote | None) -> Iterator[StepResult]:
    """Run the steps, and read their outcomes from the device only at each pause."""
    stepper, steps = run.stepper, range(run.start.step + 1, run.job.steps + 1)
    pending: dict[int, PendingOutcome] = {}
    started = time.perf_counter()
    lookahead = Lookahead.of(stepper.model.vision, run.job)
    depth = 2 if lookahead else 1
    samples = len(steps) * run.loader.global_batch_size // run.loader.ranks
    read = ReadAhead(run.corpus.cache, steps, run.prefetch, samples).before(run.inputs)
    ahead = prefetch(read, steps, run.loader.device, run.check_evaluation, depth)
    with contextlib.closing(ahead):
        for step in steps:
            with record_function(STEP):
                (batches, images), prefetching = next(ahead)
                tally = stepper.backward(batches, images=images)
                if lookahead and step + 1 in steps:
                    lookahead.encode(prefetching[1])
                wait_for_vote = _cast(vote, prefetching) if vote else None
                pending[step] = stepper.update(tally, run.lr(step))
                stop = wait_for_vote() if wait_for_vote else 0
            note_step()
            if stop or run.job.pauses_at(step):
                outcomes = {number: pending.pop(number).wait() for number in list(pending)}
                seconds = (time.perf_counter() - started) / len(outcomes)
                for number, outcome in outcomes.items():
                    signal = stop if number == step else 0
                    yield StepResult(number, run.lr(number), outcome, seconds, signal)
                started = time.perf_counter()
            if stop:
                return
