"""Saves a running job's checkpoints, in the background where host memory allows."""

import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.checkpoint.planners import Piece
from meshmoe.trainer.checkpoint.storage import write_together
from meshmoe.trainer.checkpoint.writing import aside_in, publish
from meshmoe.trainer.config.checkpoint import CheckpointConfig
from meshmoe.trainer.errors import UserError


class _Task(threading.Thread):
    """A daemon: a process that must leave at once does not wait for it."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="checkpoint", daemon=True)
        self._work = work
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self.error = error


@dataclass
class _Save:
    folder: Path
    paused: float = 0.0  # seconds of the loop's


@dataclass
class Saver:
    """Every rank must make the same calls to `save`. One save is under way at a time."""

    config: CheckpointConfig
    run_dir: Path
    token: str  # the same on all ranks, and never that of a dead run's straggler
    pieces: Mapping[str, Piece]  # those that this rank writes, sharing the live tensors' memory
    group: dist.ProcessGroup  # on gloo, and used by nothing else
    device: torch.device
    say: Callable[[str], None]
    carried: Mapping[str, bytes]  # files that every checkpoint gets

    def __post_init__(self) -> None:
        self._copies: dict[str, Tensor] | None = None
        self._task: _Task | None = None
        self._under_way: _Save | None = None
        self._kept = history.kept_for_good(self.run_dir) if self.group.rank() == 0 else set()

    @property
    def bytes_of_copies(self) -> int:
        sizes = [piece.tensor.nbytes for piece in self.pieces.values()]
        if self.device.type == "cpu":
            return sum(sizes)
        return sum(1 << (size - 1).bit_length() for size in sizes)  # as pinned memory is rounded

    def make_room_for_copies(self) -> None:
        """Lets saves run in the background. Touching the memory now shortens the first pause."""

        def allocate() -> None:
            pinned = self.device.type != "cpu"
            if pinned:  # a new thread starts on GPU 0
                torch.get_device_module(self.device).set_device(self.device)
            try:
                copies = {
                    name: torch.empty(piece.tensor.shape, pin_memory=pinned)
                    for name, piece in self.pieces.items()
                }
            except (RuntimeError, MemoryError):  # this rank's saves then hold up its loop
                return
            for copy in copies.values():
                copy.numpy().fill(0)  # torch would start a second team of threads
            self._copies = copies

        self.wait()
        self._task = _Task(allocate)

    def save(self, state: RunState, *, last: bool, prune: bool) -> None:
        """`last`: no step follows, so there is nothing to gain by a copy."""
        started = time.perf_counter()
        self.wait()
        save, pieces = _Save(history.folder_for(self.run_dir, state.step)), self.pieces
        if self._copies is None or last:
            self._write(save.folder, pieces, state, prune)
            save.paused = time.perf_counter() - started
            self._report(save)
            return
        pieces = {
            name: piece._replace(tensor=self._copies[name].copy_(piece.tensor, non_blocking=True))
            for name, piece in pieces.items()
        }
        torch.get_device_module(self.device).synchronize(self.device)
        save.paused, self._under_way = time.perf_counter() - started, save
        self._task = _Task(partial(self._write, save.folder, pieces, state, prune))

    def poll(self) -> None:
        """Reports a background save that has ended, or raises its failure."""
        if self._task is not None and not self._task.is_alive():
            self.wait()

    def wait(self) -> None:
        task, save, self._task, self._under_way = self._task, self._under_way, None, None
        if task is not None:
            task.join()
            if task.error is not None:
                raise task.error
        if save is not None:
            self._report(save)

    def _report(self, save: _Save) -> None:
        self.say(
            f"saved    {save.folder.relative_to(self.run_dir)}, with a pause of {save.paused:.2f} s"
        )

    def _write(
        self, target: Path, pieces: Mapping[str, Piece], state: RunState, prune: bool
    ) -> None:
        aside, first = aside_in(target.parent, f"{self.token}-{state.step}"), self.group.rank() == 0
        try:
            write_together(aside, pieces, state, self.group, self.carried)
            if first:
                publish(aside, target)
        except (OSError, UserError) as error:
            shutil.rmtree(aside, ignore_errors=True)  # on every rank: any may be the first to stop
            cause = getattr(error, "strerror", None) or error
            newest = next(iter(history.saved_steps(self.run_dir)), None)
            left = f"Step {newest} is kept" if newest else "There is no earlier checkpoint"
            raise UserError(
                f"Cannot save {target}: {cause}. {left}. Mend that, and run again with "
                f"run_dir={self.run_dir}"
            ) from None
        if first and prune:
            try:
                with waiting_for_disk:
                    history.prune(
                        self.run_dir, self.config.keep, self.config.keep_every, self._kept
                    )
            except OSError as error:
                self.say(f"warning: cannot delete {error.filename}: {error.strerror}")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.wait()
        elif isinstance(error, Exception) and self._task is not None:
            self._task.join()  # what went wrong later does not spoil it
