"""What the user sees, and `train.log`: a progress bar on a terminal, plain lines anywhere else."""

import contextlib
import errno
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from meshmoe.launch.stop import drop_dead_output


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `tee` that reads us. That must not cost the run its last save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def _surviving_a_hangup() -> Iterator[None]:
    """A terminal may close before its SIGHUP comes, or send none. `train.log` has every line."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        drop_dead_output()


class Screen:
    def __init__(self, log: Path, steps: int) -> None:
        self._log = log.open("a", encoding="utf-8", buffering=1)
        self._steps = steps
        self._console = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, refresh_per_second=4, transient=True)
        self._task = self._bar.add_task("starting", total=steps)
        self._live = self._console.is_terminal and self._console.is_interactive
        self._first_step: tuple[int, float] | None = None
        self._left = ""

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        with _surviving_a_hangup():
            self._console.print(text.encode(encoding, "replace").decode(encoding))
        self.record(text)

    def record(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a write that matters reports a full disk
            print(text, file=self._log)

    def advance(self, step: int, loss: float, tokens_per_second: float) -> None:
        """After every step."""
        if self._first_step is None:  # it is slower than the rest, so the clock starts after it
            self._first_step = step, time.monotonic()
            if self._live:
                with _surviving_a_hangup():
                    self._bar.start()
        else:
            first, since = self._first_step
            seconds = (time.monotonic() - since) / (step - first) * (self._steps - step)
            self._left = f"  {timedelta(seconds=round(seconds))} left"
        status = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s{self._left}"
        self._bar.update(self._task, completed=step, description=status)

    def write(self, row: Mapping[str, Any]) -> None:
        """After a logged step."""
        losses = [f"{key} {value:.4f}" for key, value in row.items() if key.startswith("eval_loss")]
        line = "  ".join(
            [
                f"step {row['step']:>{len(str(self._steps))}}/{self._steps}",
                f"loss {row['loss']:.4f}",
                *losses,
                f"grad_norm {row['grad_norm']:.3g}",
                f"lr {row['lr']:.2e}",
                *([f"mfu {row['mfu']:.1%}"] if "mfu" in row else []),
                f"{row['tokens_per_second']:,.0f} tokens/s{self._left}",
                *([f"dropped {row['dropped_fraction']:.1%}"] if row["dropped_fraction"] else []),
                *(["FORCED BALANCE"] if row.get("forced_balance") else []),
            ]
        )
        (self.record if self._live and not losses else self.say)(line)

    def end_progress(self) -> None:
        if self._live:
            with _surviving_a_hangup():
                self._bar.stop()

    def close(self) -> None:
        self.end_progress()
        with contextlib.suppress(OSError):
            self._log.close()
