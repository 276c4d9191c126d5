"""Shows a run's progress, and keeps a copy of its output in `train.log`.

On a terminal the steps appear as a progress bar. Anywhere else, and whenever the application has
configured logging, each logged step is a line. `train.log` gets the lines in both cases.
"""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from meshmoe import _logging
from meshmoe.trainer.display import printable
from meshmoe.trainer.metrics.jsonl import ANSWERS

logger = logging.getLogger(__name__)


class _LogFile(logging.FileHandler):
    """Appends to `train.log`. It ignores errors: the writes that matter will report a full disk."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="replace")
        self.setFormatter(_logging.ConsoleFormatter())

    def handleError(self, record: logging.LogRecord) -> None:
        pass


class Screen:
    """Rank 0's output. Until `close`, all that the trainer logs is copied to the file `log`."""

    def __init__(self, log: Path, steps: int, work: Callable[[int], float] = float) -> None:
        """`work` gives the work up to a step, in any unit, for the estimate of the time left."""
        self._steps, self._work = steps, work
        self._file = _LogFile(log)
        self._copying = contextlib.ExitStack()
        self._copying.enter_context(_logging.copying_to(self._file))
        # While the bar is live, rich routes stdout and stderr through this console, above the bar.
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, refresh_per_second=4, transient=True)
        self._task = self._bar.add_task("starting", total=steps)
        on_a_terminal = console.is_terminal and console.is_interactive
        self._shows_bar = on_a_terminal and _logging.prints_to_console()
        self._first_step: tuple[int, float] | None = None  # its number, and when it ended
        self._time_left = ""

    def say(self, text: str) -> None:
        """Log `text`, at the level WARNING if it starts with "warning: "."""
        if text.startswith("warning: "):
            logger.warning(text.removeprefix("warning: "), extra=_logging.ON_STDOUT)
        else:
            logger.info(text)

    def record(self, text: str) -> None:
        """Write `text` to the log file only."""
        self._file.handle(logging.makeLogRecord({"msg": text, "levelno": logging.INFO}))

    def advance(self, step: int, loss: float, tokens_per_second: float) -> None:
        """Update the progress bar and the estimate of the time left, after every step."""
        if self._first_step is None:  # it is slower than the rest, so the clock starts after it
            self._first_step = step, time.monotonic()
            if self._shows_bar:
                with _logging.surviving_closed_output(sys.stdout):
                    self._bar.start()
        else:
            first, since = self._first_step
            begin, now, end = map(self._work, (first, step, self._steps))
            seconds = (time.monotonic() - since) / (now - begin) * (end - now)
            self._time_left = f"  {timedelta(seconds=round(seconds))} left"
        status = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s{self._time_left}"
        self._bar.update(self._task, completed=step, description=status)

    def write(self, row: Mapping[str, Any]) -> None:
        """Show a logged step's metrics as one line. Beside the bar, only evaluations are shown."""
        evaluations = [key for key in row if key.startswith(("eval_loss", "eval_reward_accuracy"))]
        fields = [f"step {row['step']:>{len(str(self._steps))}}/{self._steps}"]
        keys = "loss", "mtp_loss", "reward_margin", "reward_accuracy", "kl_divergence", *evaluations
        fields += [f"{key} {row[key]:.4f}" for key in keys if key in row]
        if row["step"]:
            fields += self._training_fields(row)
        if self._shows_bar and not evaluations:
            self.record("  ".join(fields))
        else:
            logger.info("  ".join(fields))
        for prompt, answer in row.get(ANSWERS, {}).items():
            for label, text in (("prompt", prompt), ("answer", answer)):
                logger.info("%-8s %s", label, printable(text).replace("\n", "\n" + " " * 9))

    def _training_fields(self, row: Mapping[str, Any]) -> list[str]:
        fields = [f"grad_norm {row['grad_norm']:.3g}", f"lr {row['lr']:.2e}"]
        if "global_batch_size" in row:
            fields.append(f"batch {row['global_batch_size']}")
        if "mfu" in row:
            fields.append(f"mfu {row['mfu']:.1%}")
        fields.append(f"{row['tokens_per_second']:,.0f} tokens/s{self._time_left}")
        if row["dropped_fraction"]:
            fields.append(f"dropped {row['dropped_fraction']:.1%}")
        if row.get("forced_balance"):
            fields.append("FORCED BALANCE")
        return fields

    def end_progress(self) -> None:
        """Remove the progress bar."""
        if self._shows_bar:
            with _logging.surviving_closed_output(sys.stdout):
                self._bar.stop()

    def close(self) -> None:
        self._copying.close()
        with contextlib.suppress(OSError):
            self._file.close()
        self.end_progress()
