"""Overlaps one micro-batch's forward pass with another's backward pass (DeepSeek-AI, 2024).

The backward pass gets a thread, but only one pass runs at a time. A pass that would wait for its
dispatch or combine hands over to the other, which computes until it has to wait too:

    forward     attention        dispatch            experts         combine
    backward    dispatch's grad  attention's grad    combine's grad  experts' grad

A pass hands over whether or not its collective has finished. So the order of all launches is fixed,
and the same on every rank, as NCCL requires.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.trainer import compat

T = TypeVar("T")
OTHER_PASS = "other micro-batch"  # a profile's range in which a pass awaits its turn


class _Abandoned(BaseException):
    """Unwinds a pass whose partner has failed."""


class _Pass:
    """One of the two passes."""

    other: "_Pass"

    def __init__(self, before_resuming: Callable[[], None]) -> None:
        self._before_resuming, self._turn = before_resuming, threading.Semaphore(0)
        self.handovers = 0
        self.done = self.failed = False
        self.near_pause = False  # it waits for the last collective of a MoE layer's backward pass
        self.pause_wanted = False

    def await_turn(self) -> None:
        self._turn.acquire()
        if self.other.failed:
            raise _Abandoned
        self._before_resuming()

    def hand_over(self) -> None:
        if not self.other.done:
            self.handovers += 1
            with record_function(OTHER_PASS):  # it is an operator, so it must run in our turn
                self.other._turn.release()
                self.await_turn()

    def run(self, work: Callable[[], T]) -> T:
        token = _current.set(self)
        try:
            return work()
        except BaseException:
            self.failed = True
            raise
        finally:
            _current.reset(token)
            self.done = True
            self.other._turn.release()


_current: ContextVar[_Pass | None] = ContextVar("overlapped pass", default=None)


@functools.cache
def _backward_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "backward")


os.register_at_fork(after_in_child=_backward_thread.cache_clear)


def backward_thread_seconds() -> float:
    """Return the CPU time that overlapped backward passes have taken in this process."""
    if not _backward_thread.cache_info().currsize:
        return 0
    return _backward_thread().submit(time.thread_time).result()


def run_overlapped(
    forward: Callable[[], T],
    backward: Callable[[], object],
    device: torch.device,
    switch: Callable[[], None],
) -> T:
    """Run both passes, and return the result of `forward`. Each handover calls `switch`."""
    first, second = _Pass(switch), _Pass(switch)
    first.other, second.other = second, first
    as_on_this_thread = compat.thread_settings(device)

    def run_backward() -> None:
        # On autograd's thread for the device, a pass that waits for its turn would block others.
        with as_on_this_thread(), torch.autograd.set_multithreading_enabled(False):
            second.await_turn()
            backward()

    running = _backward_thread().submit(copy_context().run, second.run, run_backward)
    try:
        out = first.run(forward)
    except _Abandoned:
        raise running.exception() or AssertionError from None
    running.result()
    return out


def handing_over(wait: Callable[[], T], *, ends_layer: bool = False) -> Callable[[], T]:
    """Return a collective's `wait` that first lets the other pass compute, if it has not since.

    In a backward pass, a collective that `ends_layer` is the last of its MoE layer.
    """
    if (this := _current.get()) is None:
        return wait
    handovers = this.handovers

    def hand_over_and_wait() -> T:
        if this.handovers == handovers:
            this.near_pause = ends_layer
            this.hand_over()
            this.near_pause = False
        return wait()

    return hand_over_and_wait


def pause_after_backward(layer: nn.Module) -> None:
    """Let a backward pass hand over once it is through this MoE layer, for `to_host`."""

    def pause(_: Tensor) -> None:
        if (this := _current.get()) is not None and this.pause_wanted:
            this.hand_over()

    def hook_input(_: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].requires_grad:
            args[0].register_hook(pause)

    layer.register_forward_pre_hook(hook_input)


def to_host(counts: Tensor) -> list[Any]:
    """Read counts from the device. An overlapped backward pass keeps the device busy meanwhile.

    It launches only its unpermute and its router. Its attention is left to hide the dispatch.
    """
    this = _current.get()
    if this is None or not this.other.near_pause:
        return counts.tolist()
    device = torch.get_device_module(counts.device)
    on_host = counts.to("cpu", non_blocking=True)
    copied = device.Event()
    copied.record()
    this.other.pause_wanted = True
    this.hand_over()
    this.other.pause_wanted = False
    copied.synchronize()
    return on_host.tolist()
