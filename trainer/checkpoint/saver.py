"""Saves a running job's checkpoints, asynchronously where host memory allows.

An asynchronous save pauses training only to copy this rank's slices into staging buffers in host
memory. A thread then writes them, over a gloo group of its own, while training goes on. A rank
without staging buffers takes part in the same collectives, but from its main thread.
"""

import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.checkpoint import history, uploads
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.checkpoint.storage import TensorSlice, Upload, save_distributed
from meshmoe.trainer.checkpoint.writing import publish, staging_path
from meshmoe.trainer.config.operations import CheckpointConfig
from meshmoe.trainer.errors import Unreadable, UserError
from meshmoe.trainer.stores import Location, requesting

if TYPE_CHECKING:
    from upath import UPath


class _BackgroundTask(threading.Thread):
    """Runs `work` at once and keeps its error. It is a daemon, so it cannot delay a forced exit."""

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


class Mirrored(Protocol):
    """A run's other files in an object store. Both methods raise if another run has taken over."""

    def require_lease(self) -> None: ...

    def upload(self) -> None: ...


class _PendingSave(NamedTuple):
    folder: Location
    pause_seconds: float


@dataclass
class Saver:
    """Saves and prunes a run's checkpoints, one save at a time.

    Every rank must make the same calls to `save`. Leaving it as a context manager waits for the
    save in progress.
    """

    config: CheckpointConfig
    run_dir: Location
    token: str
    """Names the staging folders, or a store's files. It is the same on all ranks and new for each
    attempt, so that a straggler from a dead attempt cannot write into ours."""
    slices: Mapping[str, TensorSlice]
    """What this rank writes, as views of the live tensors."""
    group: dist.ProcessGroup
    """A gloo group that nothing else uses, because its collectives run beside training's."""
    device: torch.device
    report: Callable[[str], None]
    """Adds a line to the run's log."""
    assets: Mapping[str, bytes]
    """Files that every checkpoint carries, such as the tokenizer's."""
    mirror: Mirrored | None = None
    """On rank 0 of a run in an object store, the run's other files."""

    def __post_init__(self) -> None:
        self._buffers: dict[str, Tensor] | None = None
        self._task: _BackgroundTask | None = None
        self._pending: _PendingSave | None = None
        self.last_saved = 0  # on rank 0, the step of the newest checkpoint that it has completed
        self._is_rank_0 = self.group.rank() == 0
        self._permanent = history.permanent_steps(self.run_dir) if self._is_rank_0 else set()

    @property
    def staging_bytes(self) -> int:
        """The host memory that this rank's staging buffers would take."""
        sizes = [4 * one.tensor.numel() for one in self.slices.values()]
        if self.device.type == "cpu":
            return sum(sizes)
        # The pinned-memory allocator rounds each block up to a power of two.
        return sum(1 << (size - 1).bit_length() for size in sizes)

    def allocate_staging_buffers(self) -> None:
        """Make later saves asynchronous. The buffers are allocated in the background."""

        def allocate() -> None:
            pinned = self.device.type != "cpu"
            if pinned:  # a new thread starts on GPU 0
                torch.get_device_module(self.device).set_device(self.device)
            try:
                buffers = {
                    name: torch.empty(one.tensor.shape, pin_memory=pinned)
                    for name, one in self.slices.items()
                }
            except (RuntimeError, MemoryError):  # this rank's saves stay synchronous
                return
            # Touch the pages now, to shorten the first pause. It goes through numpy because torch
            # would start a second thread pool.
            for buffer in buffers.values():
                buffer.numpy().fill(0)
            self._buffers = buffers

        self.wait()
        self._task = _BackgroundTask(allocate)

    def save(self, state: RunState, *, last: bool, prune: bool) -> None:
        """Save a checkpoint, and with `prune`, delete old ones once it is complete.

        The `last` save is synchronous, because there is no training left to overlap it with.
        """
        started = time.perf_counter()
        self.wait()
        folder = history.folder_for(self.run_dir, state.step)
        if self._buffers is None or last:
            self._write(folder, self.slices, state, prune)
            self._report_saved(folder, time.perf_counter() - started)
            return
        staged, device_module = {}, torch.get_device_module(self.device)
        device_module.synchronize(
            self.device
        )  # offloaded state may still be on its way to the host
        for name, one in self.slices.items():
            buffer = self._buffers[name].copy_(one.values(), non_blocking=True)
            staged[name] = one._replace(tensor=buffer, decode=None)
        device_module.synchronize(self.device)
        self._pending = _PendingSave(folder, time.perf_counter() - started)
        self._task = _BackgroundTask(partial(self._write, folder, staged, state, prune))

    def poll(self) -> None:
        """Report a background save that has ended, or raise its error. It never blocks."""
        if self._task is not None and not self._task.is_alive():
            self.wait()

    def wait(self) -> None:
        """Wait for the background save, if there is one, and report it or raise its error."""
        task, pending = self._task, self._pending
        self._task = self._pending = None
        if task is not None:
            task.join()
            if task.error is not None:
                raise task.error
        if pending is not None:
            self._report_saved(*pending)

    def _report_saved(self, folder: Location, pause_seconds: float) -> None:
        name = f"{folder.parent.name}/{folder.name}"
        self.report(f"saved    {name}, with a pause of {pause_seconds:.2f} s")

    def _write(
        self, target: Location, slices: Mapping[str, TensorSlice], state: RunState, prune: bool
    ) -> None:
        try:
            if isinstance(target, Path):
                self._write_and_rename(target, slices, state)
            else:
                self._upload(target, slices, state)
        except (OSError, UserError) as error:
            cause = getattr(error, "strerror", None) or error
            left = "Earlier checkpoints are kept"  # a store that has failed cannot say which
            if isinstance(target, Path):
                newest = next(iter(history.saved_steps(self.run_dir)), None)
                left = f"Step {newest} is kept" if newest else "There is no earlier checkpoint"
            raise UserError(
                f"Cannot save {target}: {cause}. {left}. Fix that, and run again with "
                f"run_dir={self.run_dir}"
            ) from None
        self.last_saved = state.step
        if self._is_rank_0 and prune:
            keep, keep_every = self.config.keep, self.config.keep_every
            try:
                with requesting(self.run_dir):
                    history.prune(self.run_dir, keep, keep_every, self._permanent)
            except OSError as error:
                self.report(f"warning: cannot delete {error.filename}: {error.strerror}")
            except Unreadable as error:
                self.report(f"warning: old checkpoints are not deleted: {error}")

    def _write_and_rename(
        self, target: Path, slices: Mapping[str, TensorSlice], state: RunState
    ) -> None:
        staging = staging_path(target.parent, f"{self.token}-{state.step}")
        try:
            save_distributed(staging, slices, state, self.group, self.assets)
            if self._is_rank_0:
                publish(staging, target)
        except (OSError, UserError):
            # Every rank cleans up, because the first to exit may end the others.
            shutil.rmtree(staging, ignore_errors=True)
            raise

    def _upload(self, target: "UPath", slices: Mapping[str, TensorSlice], state: RunState) -> None:
        """Save to an object store. What a failure leaves is cleared when the run starts again."""

        def begin() -> None:
            assert self.mirror is not None
            with waiting_for_disk:
                self.mirror.require_lease()
                uploads.mark_unfinished(target)

        def before_manifest() -> None:
            assert self.mirror is not None
            with waiting_for_disk:
                self.mirror.upload()  # a resume will not log these steps again

        upload = Upload(self.token, begin, before_manifest)
        save_distributed(target, slices, state, self.group, self.assets, upload)
        if self._is_rank_0:
            uploads.mark_finished(target)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.wait()
        elif isinstance(error, Exception) and self._task is not None:
            self._task.join()  # the save is of an earlier, good step, so let it finish
