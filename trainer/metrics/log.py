"""Rank 0's record of a run: turns each step into a row for the file, the console and the logger."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.schema import to_plain, to_yaml
from meshmoe.trainer.files import replace_file, writing_to
from meshmoe.trainer.metrics.console import Screen
from meshmoe.trainer.metrics.folder import CONFIG, LOG, METRICS, ensure_wandb_id
from meshmoe.trainer.metrics.jsonl import JsonLines, rewind_metrics
from meshmoe.trainer.metrics.load import CollapseWatch
from meshmoe.trainer.metrics.loggers.process import NEW_RUN_ID, LoggerProcess, RunInfo
from meshmoe.trainer.metrics.loggers.rollback import RollbackWatch
from meshmoe.trainer.metrics.mfu import peak_flops, run_flops_per_token
from meshmoe.trainer.metrics.mirror import Mirror
from meshmoe.trainer.metrics.parts import PartSums, PartTotals
from meshmoe.trainer.metrics.tally import StepTotals


def loss_metrics(totals: StepTotals) -> dict[str, float]:
    """Return a step's losses and its objective's metrics, under their names in the log."""
    return {
        "loss": totals.loss,
        **({} if totals.mtp_loss is None else {"mtp_loss": totals.mtp_loss}),
        **totals.objective_metrics,
        "balance_loss": totals.balance_loss,
        "z_loss": totals.z_loss,
    }


class RunLog:
    """Writes `config.yaml`, `metrics.jsonl` and `train.log`, and feeds wandb or TensorBoard."""

    def __init__(
        self, job: Job, folder: Path | Mirror, step: int, tokens: int, wandb_id: str | None
    ) -> None:
        """Open the log of a run that continues after `step` and `tokens`, which are 0 at first.

        `wandb_id` is the id in the checkpoint from which it resumes, if any.
        """
        self.mirror = folder if isinstance(folder, Mirror) else None
        folder = folder.local if isinstance(folder, Mirror) else folder
        self._job, self._folder = job, folder
        config = to_plain(job.resolved_config())
        with writing_to(folder):
            self.wandb_id, is_new = ensure_wandb_id(folder, wandb_id)
            replace_file(folder / CONFIG, to_yaml(config).encode())
            rewind_metrics(folder, step)
            self._rows = JsonLines(folder / METRICS)
            self.screen = Screen(folder / LOG, job.steps, job.config.train.batch_sizes.samples)
        self._collapse = CollapseWatch()
        self._flops_per_token = run_flops_per_token(
            job.config, job.teacher.model if job.teacher else None
        )
        self._peak_flops = peak_flops(job)
        self.tokens = tokens
        self._window_tokens, self._window_seconds = 0, 0.0  # since the last logged step
        self._window_vision_flops, self.parts = 0, PartSums()
        self._rollback = RollbackWatch(folder, step) if job.config.logger.kind == "wandb" else None
        self._logger: LoggerProcess | None = None
        if job.config.logger.kind != "console":
            run = RunInfo(config, str(folder), step, self.wandb_id, is_new)
            self._logger = LoggerProcess(run, self.screen.say)

    def start(self, evaluation: Mapping[str, Any]) -> None:
        """Log the evaluation before the first step, as step 0."""
        self._write({"step": 0, "tokens": 0, **evaluation})

    def step(
        self,
        step: int,
        totals: StepTotals,
        seconds: float,
        more: Mapping[str, Any],
        *,
        keep: bool,
        parts: PartTotals | None = None,
    ) -> None:
        """Count a step, and log it if it is due or `keep` is set. `more` has further metrics."""
        self.tokens += totals.tokens
        self._window_tokens += totals.tokens
        self._window_seconds += seconds
        if parts is not None:
            self.parts.add(parts)
            self._window_vision_flops += parts.model_flops
        speed = self._window_tokens / self._window_seconds
        self.screen.advance(step, totals.loss, speed)
        if warning := self._collapse.check(totals.load):
            self.screen.say(f"warning: at step {step}, {warning}")
        if not (self._job.logs_at(step) or keep):
            return
        flops = speed * self._flops_per_token + self._window_vision_flops / self._window_seconds
        self._window_tokens, self._window_seconds, self._window_vision_flops = 0, 0.0, 0
        row = {
            "step": step,
            "tokens": self.tokens,
            **loss_metrics(totals),
            **more,
            "tokens_per_second": speed,
            **({} if parts is None else parts.metrics()),
        }
        if self._peak_flops:
            row["mfu"] = flops / self._peak_flops
        row["peak_memory_bytes"] = totals.peak_memory_bytes
        row["dropped_fraction"] = totals.dropped_fraction
        self._write(row | self._routing_metrics(step, totals))

    def _write(self, row: Mapping[str, Any]) -> None:
        with writing_to(self._folder):
            self._rows.write(row)
        if self._logger is not None:
            self._logger.write(self._branch_if_rolled_back(row) | dict(row))
        self.screen.write(row)

    def _branch_if_rolled_back(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entry that makes wandb start a new run after a rollback, or an empty dict."""
        if self._rollback is None or not self._rollback.departs(row):
            return {}
        with writing_to(self._folder):
            old, self.wandb_id = self.wandb_id, self._rollback.new_wandb_id()
        self.screen.say(
            f"note     step {row['step']} differs from the last attempt's, so wandb goes on as "
            f"run {self.wandb_id}, and {old} is tagged abandoned"
        )
        return {NEW_RUN_ID: self.wandb_id}

    def check_folder(self) -> str | None:
        """Return a message if the run's folder, or its metrics, are no longer where they were."""
        if self.mirror is not None and self.mirror.lease.lost:
            return f"{self.mirror.lease.lost}."
        if not self._rows.is_gone():
            return None
        return f"{self._folder / METRICS} was deleted or moved while the run was going."

    def flush_to_disk(self) -> None:
        """Fsync the metrics. Call it before a checkpoint: a resume will not log them again."""
        with writing_to(self._folder):
            self._rows.flush_to_disk()

    def _routing_metrics(self, step: int, totals: StepTotals) -> dict[str, Any]:
        load, config = totals.load, self._job.config
        row: dict[str, Any] = load.imbalance("expert_imbalance")
        if not load.layers:
            return row
        row |= load.dead() | {f"router/{name}": n for name, n in totals.router_metrics.items()}
        row |= load.by_layer("router_entropy", statistics.fmean(totals.entropies), totals.entropies)
        if config.model.moe.router.force_balance:
            row["forced_balance"] = True
        # The full table is large for a large model, so it is logged a tenth as often.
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
