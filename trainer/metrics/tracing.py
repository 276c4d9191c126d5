"""Counts, operation by operation, the memory that tensors hold and the bytes that a rank sends."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshmoe.trainer import compat


def _leaves(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)


def _size(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _leaves(value))


def _sent(name: str, args: tuple[Any, ...]) -> tuple[str, float] | None:
    """By the best algorithm for large messages, a ring. What stays on the rank is not sent."""
    if name == "send":
        return "send", _size(args[0])
    if name == "allreduce_":
        return "all_reduce", 2 * _size(args[0]) * (
            1 - 1 / compat.unbox_process_group(args[1]).size()
        )
    if name == "_allgather_base_":
        return "all_gather", _size(args[0]) - _size(args[1])
    if name == "_reduce_scatter_base_":
        return "reduce_scatter", _size(args[1]) - _size(args[0])
    if name == "alltoall_base_":
        group = compat.unbox_process_group(args[2])
        rows = args[4] or [1] * group.size()
        return "all_to_all", _size(args[1]) * (1 - rows[group.rank()] / max(1, sum(rows)))
    return None


class Trace(compat.DispatchMode):
    """Of the tensors that this thread makes. A kernel's or a backend's own space is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = self.operations = 0
        self.sent: Counter[str] = Counter()  # by kind of collective
        self._sizes: dict[int, int] = {}
        self._lock = threading.RLock()  # a backend's thread may be the last to let go of a tensor

    @contextlib.contextmanager
    def watching(self) -> Iterator["Trace"]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # with more, the kernels hand work to other threads
        try:
            with compat.on_storage_resize(self._resized), self:
                yield self
        finally:
            torch.set_num_threads(threads)

    def count(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes and not tensor.is_meta:
                self._sizes[id(storage)] = 0
                weakref.finalize(storage, self._freed, id(storage)).atexit = False
            self._resized(storage)

    def _resized(self, storage: torch.UntypedStorage) -> None:
        with self._lock:
            if (before := self._sizes.get(id(storage))) is not None:
                self._sizes[id(storage)] = now = storage.nbytes()
                self.held += now - before
                self.peak = max(self.peak, self.held)

    def _freed(self, key: int) -> None:
        with self._lock:
            self.held -= self._sizes.pop(key)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back, with this rank's own tensors
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d" and (sent := _sent(func.name().partition("::")[2], args)):
            self.sent[sent[0]] += round(sent[1])
        self.operations += func.namespace != "prim"
        self.count(_leaves(result))
        return result
