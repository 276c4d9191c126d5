"""Lets a module cooperate with activation checkpointing (Chen et al., 2016).

When a checkpointed region runs again in the backward pass, its modules can reuse values of the
first pass (`once`), and skip an output that no gradient depends on (`needs_output`). They can also
start it early (`recompute_trigger`).
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class _Trigger:
    """Saves a tensor in a region, as reading that in the backward pass starts the recompute."""

    def __init__(self) -> None:
        self._saved: Tensor | None = torch.empty(0, requires_grad=True).sin()

    def __call__(self) -> None:
        saved, self._saved = self._saved, None  # it keeps the region's inputs alive
        if saved is not None and saved.grad_fn is not None:
            saved.grad_fn._saved_self  # type: ignore[attr-defined]  # noqa: B018


class Recomputation:
    """One call of a checkpointed region. Its first pass records, and each later one replays."""

    def __init__(self, last_summand: nn.Module | None) -> None:
        """The output of `last_summand` is only added to the region's, so no gradient reads it."""
        self._last_summand = last_summand
        self._values: list[Any] = []
        self._replay: Iterator[Any] | None = None
        self._recorded = False
        self._trigger: _Trigger | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Mark one forward pass of the region."""
        self._replay = iter(self._values) if self._recorded else None
        # Each pass makes one, as checkpointing requires that both save the same tensors.
        self._recorded, self._trigger = True, _Trigger()
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            self._trigger = None  # or it would form a cycle through autograd's graph


_active: ContextVar[Recomputation | None] = ContextVar("recomputation", default=None)


def once(compute: Callable[[], T]) -> T:
    """Return `compute()`. A recomputed forward pass gets the first pass's value, with no call."""
    region = _active.get()
    if region is None:
        return compute()
    if region._replay is not None:
        return next(region._replay)
    region._values.append(value := compute())
    return value


def needs_output(module: nn.Module) -> bool:
    """Return False while recompute runs `module` only for the tensors that it saves."""
    region = _active.get()
    return region is None or region._replay is None or module is not region._last_summand


def recompute_trigger() -> Callable[[], None]:
    """Return a function with which a backward pass has the current region recomputed at once."""
    region = _active.get()
    if region is None or region._replay is not None or region._trigger is None:
        return lambda: None
    return region._trigger
