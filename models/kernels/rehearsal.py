"""Lets the kernels run on fake CPU tensors as they would on another device, for the planner."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

_imitated: list[str] = []


@contextlib.contextmanager
def imitating(device_type: str) -> Iterator[None]:
    """Make the kernels take this device's code paths, and read no tensor's values."""
    _imitated.append(device_type)
    try:
        yield
    finally:
        _imitated.pop()


def is_imitating() -> bool:
    """Return whether tensors are fake, so that none may be cached."""
    return bool(_imitated)


def takes_cpu_path(device: torch.device) -> bool:
    """Return whether a kernel on `device` should run its CPU implementation."""
    return (_imitated[-1] if _imitated else device.type) == "cpu"


def grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Call `F.grouped_mm`. Its shape rule for fake tensors takes only bf16, so we supply one."""
    if not _imitated:
        return F.grouped_mm(left, right, offs=offsets)
    if right.dim() == 2:
        return left.new_empty(len(offsets), len(left), right.shape[-1])
    return left.new_empty(len(left), right.shape[-1])


def evenly(total: int, parts: int) -> list[int]:
    """Split `total` into counts that differ by one at most."""
    return [(total + part) // parts for part in range(parts)]


def counts_to_host(counts: Tensor, total: int) -> list[int]:
    """Read counts that sum to `total`. Fake tensors have no values, so theirs are even."""
    return evenly(total, len(counts)) if _imitated else counts.tolist()
