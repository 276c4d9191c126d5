"""The training loop: a generator of step results, for the caller to log and evaluate between."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.config.job import Job
from trainer.data.corpus import Corpus
from trainer.data.loader import Batch, Loader
from trainer.errors import UserError
from trainer.optim.schedule import lr_factor
from trainer.step import Outcome, Stepper


@dataclass
class Run:
    """One rank's live objects."""

    job: Job
    corpus: Corpus
    loader: Loader
    stepper: Stepper

    def batches(self, step: int) -> list[Batch]:
        config = self.job.config
        first = (step - 1) * config.train.global_batch_size
        seed = config.seed if config.data.shuffle else None
        return self.loader.training(self.corpus.train, first, seed)

    def lr(self, step: int) -> float:
        config = self.job.config
        return config.optimizer.lr * lr_factor(config.schedule, step, self.job.steps)


@dataclass(frozen=True)
class StepResult:
    step: int  # from 1
    lr: float
    outcome: Outcome
    seconds: float


def train(run: Run) -> Iterator[StepResult]:
    limit, failures = min(run.job.config.train.max_skipped_steps, run.job.steps), 0
    for step in range(1, run.job.steps + 1):
        started, lr = time.perf_counter(), run.lr(step)
        run.stepper.model.units.begin_step()
        outcome = run.stepper.update(run.stepper.backward(run.batches(step)), lr)
        yield StepResult(step, lr, outcome, time.perf_counter() - started)
        failures = failures + (not outcome.overflowed) if outcome.skipped else 0
        if failures >= limit:
            raise UserError(
                f"Stopped at step {step}: the loss or the gradient norm was not finite for {limit} "
                "steps in a row (train.max_skipped_steps). Try a lower optimizer.lr, a longer "
                "schedule.warmup_steps, or a wider precision."
            )
