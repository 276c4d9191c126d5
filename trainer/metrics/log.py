"""Rank 0's record of a run: turns steps into rows, for the file, the screen and the logger."""

import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from meshmoe.models.flops import flops_per_token
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.schema import to_plain, to_yaml
from meshmoe.trainer.metrics import folder as names
from meshmoe.trainer.metrics.console import Screen
from meshmoe.trainer.metrics.load import CollapseWatch
from meshmoe.trainer.metrics.loggers.protocol import NEW_RUN_ID, Start
from meshmoe.trainer.metrics.loggers.relay import Relay
from meshmoe.trainer.metrics.mfu import peak_flops
from meshmoe.trainer.metrics.rollback import RollbackWatch
from meshmoe.trainer.metrics.rows import JsonLines
from meshmoe.trainer.metrics.tally import StepTotals


class RunLog:
    def __init__(
        self, job: Job, folder: Path, step: int, tokens: int, wandb_id: str | None
    ) -> None:
        """For a run that goes on after `step` and `tokens`, under the id that it had, if any."""
        self._job, self._folder = job, folder
        config = to_plain(job.resolved_config())
        text = to_yaml(config)
        with names.writing_to(folder):
            self.wandb_id, new = names.identity(folder, wandb_id)
            names.replace_file(folder / names.CONFIG, text.encode())
            names.rewind_metrics(folder, step)
            self._rows = JsonLines(folder / names.METRICS)
            self.screen = Screen(folder / names.LOG, job.steps)
        start = Start(config, str(folder), step, self.wandb_id, new, sys.argv)
        self._logger = (
            None if job.config.logger.kind == "console" else Relay(start, self.screen.say)
        )
        self._rollback = RollbackWatch(folder, step) if job.config.logger.kind == "wandb" else None
        self._collapse = CollapseWatch()
        self._flops = flops_per_token(job.config.model, job.config.train.seq_length)
        self._peak = peak_flops(job)
        self.tokens = tokens
        self._window_tokens, self._window_seconds = 0, 0.0

    def step(
        self, step: int, totals: StepTotals, seconds: float, more: Mapping[str, Any], *, keep: bool
    ) -> None:
        """Count a step, and write it if it is due or `keep` is set."""
        self.tokens += totals.tokens
        self._window_tokens += totals.tokens
        self._window_seconds += seconds
        speed = self._window_tokens / self._window_seconds
        self.screen.advance(step, totals.loss, speed)
        if warning := self._collapse.check(totals.load):
            self.screen.say(f"warning: at step {step}, {warning}")
        if not (self._job.logs_at(step) or keep):
            return
        self._window_tokens, self._window_seconds = 0, 0.0
        row = {
            "step": step,
            "tokens": self.tokens,
            "loss": totals.loss,
            "balance_loss": totals.balance_loss,
            "z_loss": totals.z_loss,
            **more,
            "tokens_per_second": speed,
            **({"mfu": speed * self._flops / self._peak} if self._peak else {}),
            "peak_memory_bytes": totals.peak_memory_bytes,
            "dropped_fraction": totals.dropped_fraction,
            **self._routing(step, totals),
        }
        with names.writing_to(self._folder):
            self._rows.write(row)
        if self._logger is not None:
            self._logger.write(self._branch_if_rolled_back(row) | row)
        self.screen.write(row)

    def _branch_if_rolled_back(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return what tells the logger to go on as a new run, or nothing."""
        if self._rollback is None or not self._rollback.departs(row):
            return {}
        with names.writing_to(self._folder):
            old, self.wandb_id = self.wandb_id, self._rollback.new_identity()
        self.screen.say(
            f"note     step {row['step']} differs from the last attempt's, so wandb goes on as "
            f"run {self.wandb_id}, and {old} is tagged abandoned"
        )
        return {NEW_RUN_ID: self.wandb_id}

    def check_folder(self) -> str | None:
        """Return a message if the run's folder, or its metrics, are no longer where they were."""
        if not self._rows.is_gone():
            return None
        return f"{self._folder / names.METRICS} was deleted or moved while the run was going."

    def flush_to_disk(self) -> None:
        """Before a checkpoint: the rows up to it will not be written again."""
        with names.writing_to(self._folder):
            self._rows.flush_to_disk()

    def _routing(self, step: int, totals: StepTotals) -> dict[str, Any]:
        load, config = totals.load, self._job.config
        row: dict[str, Any] = load.imbalance("expert_imbalance")
        if not load.layers:
            return row
        row |= load.dead() | {f"router/{name}": n for name, n in totals.router_metrics.items()}
        row |= load.by_layer("router_entropy", statistics.fmean(totals.entropies), totals.entropies)
        if config.model.moe.router.force_balance:
            row["forced_balance"] = True
        # The whole table is large for a large model, so it is kept a tenth as often.
        if step in (1, self._job.steps) or step % (10 * config.train.log_every) == 0:
            row["expert_load"] = load.counts.tolist()
        return row

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None:
            cause = repr(error) if isinstance(error, Exception) else "it was told to stop"
            self.screen.record(f"The run ended early: {cause}")
        self._rows.close()
        self.screen.end_progress()
        if self._logger is not None:
            self._logger.close(failed=error is not None)
        self.screen.close()
