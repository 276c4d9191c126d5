"""Dispatch modes that watch every torch operation, with real tensors or fake ones.

`Tracer` counts the memory and the communication of a training step. `Timeline` records one block in
more detail, so that the result can be scaled to other batch sizes. Both see only tensors: a
kernel's or a communication backend's workspace is not counted.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry

from meshmoe.trainer import compat
from meshmoe.trainer.planner.cost.machine import Collective, fraction_sent
from meshmoe.trainer.planner.cost.profile import Level


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _bytes_in(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors_in(value))


class Call(NamedTuple):
    """One call of a collective."""

    collective: Collective
    group: dist.ProcessGroup
    size: int  # bytes of the full buffer


# For each c10d operator: its kind, and the positions of its group and of its full buffer.
_OPERATORS: dict[str, tuple[Collective, int, int]] = {
    "c10d::send": ("send", 1, 0),
    "c10d::allreduce_": ("all_reduce", 1, 0),
    "c10d::_allgather_base_": ("all_gather", 2, 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 2, 1),
    "c10d::alltoall_base_": ("all_to_all", 2, 1),
}


def _collective_call(func: Any, args: tuple[Any, ...]) -> Call | None:
    if func.namespace != "c10d" or func.name() not in _OPERATORS:
        return None
    collective, group, buffer = _OPERATORS[func.name()]
    return Call(collective, compat.unbox_process_group(args[group]), _bytes_in(args[buffer]))


def _bytes_sent(call: Call, args: tuple[Any, ...]) -> float:
    if call.collective == "all_to_all" and (input_splits := args[4]):
        return call.size * (1 - input_splits[call.group.rank()] / max(1, sum(input_splits)))
    return call.size * fraction_sent(call.collective, call.group.size())


class Tracer(compat.DispatchMode):
    """Counts the bytes held by the tensors that this thread creates, and the bytes it sends."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0
        self.sent: Counter[str] = Counter()  # by kind of collective
        self._sizes: dict[int, int] = {}
        self._lock = threading.RLock()  # a backend's thread may drop a tensor's last reference

    @contextlib.contextmanager
    def watching(self) -> Iterator["Tracer"]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # with more, the CPU kernels hand work to unwatched threads
        try:
            with compat.on_storage_resize(self._resized), self:
                yield self
        finally:
            torch.set_num_threads(threads)

    def _track(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes and not tensor.is_meta:
                self._sizes[id(storage)] = 0
                weakref.finalize(storage, self._freed, id(storage)).atexit = False
            self._resized(storage)

    def _resized(self, storage: torch.UntypedStorage) -> None:
        with self._lock:
            if (before := self._sizes.get(id(storage))) is not None:
                self._sizes[id(storage)] = storage.nbytes()
                self.held += storage.nbytes() - before
                self.peak = max(self.peak, self.held)

    def _freed(self, key: int) -> None:
        with self._lock:
            self.held -= self._sizes.pop(key)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor dispatches it again, on the local tensors
        result = func(*args, **(kwargs or {}))
        if call := _collective_call(func, args):
            self.sent[call.collective] += round(_bytes_sent(call, args))
        self._track(_tensors_in(result))
        return result


# Who allocates: the block itself, its routed experts, or the stand-in for their dispatcher.
Scope = Literal["block", "experts", "dispatcher"]


@dataclass
class _Allocation:
    size: int
    scope: Scope
    from_tokens: bool = False  # it was computed from the block's input or output gradient
    is_gradient: bool = False  # of a parameter, so its size does not depend on the tokens


class _Event(NamedTuple):
    allocation: _Allocation | None = None
    change: int = 0
    gradients: int = 0


class Timeline(compat.DispatchMode):
    """Records each allocation, each release and each collective, and counts FLOPs.

    It follows the data flow from the tensors given to `mark_as_tokens`. What is computed from them
    grows with the micro-batch, except for the parameters' gradients. All else has a fixed size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scope: Scope = "block"
        self.calls: list[tuple[int, Call]] = []  # each with its time
        self.matmul_flops = self.attention_flops = self.operations = 0
        self._events: list[_Event] = []
        self._live: dict[int, _Allocation] = {}

    def now(self) -> int:
        """Return a time that no other call returns, as an index into `levels`."""
        self._events.append(_Event())
        return len(self._events) - 1

    def mark_as_tokens(self, tensor: Tensor) -> None:
        self._live[id(tensor.untyped_storage())].from_tokens = True

    def mark_as_gradient(self, grad: Tensor) -> None:
        allocation = self._live.get(id(grad.untyped_storage()))
        if allocation is not None and allocation.scope == "block":
            allocation.is_gradient = True
            self._events.append(_Event(gradients=_bytes_in(grad)))

    def levels(self, scope: Scope) -> list[Level]:
        """Return the memory that a scope holds at each time."""
        variable = fixed = gradients = 0
        levels = []
        for allocation, change, gradient in self._events:
            gradients += gradient
            if allocation is not None and allocation.scope == scope:
                if allocation.from_tokens and not allocation.is_gradient:
                    variable += change
                else:
                    fixed += change
            levels.append(Level(variable, fixed, gradients))
        return levels

    def _freed(self, key: int) -> None:
        allocation = self._live.pop(key)
        self._events.append(_Event(allocation, -allocation.size))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.namespace == "prim":
            return result
        inputs = {id(one.untyped_storage()) for one in _tensors_in([args, [*kwargs.values()]])}
        from_tokens = any(self._live[key].from_tokens for key in inputs if key in self._live)
        for tensor in _tensors_in(result):
            storage = tensor.untyped_storage()
            key = id(storage)
            if key not in self._live and key not in inputs:
                self._live[key] = _Allocation(storage.nbytes(), self.scope)
                self._events.append(_Event(self._live[key], storage.nbytes()))
                weakref.finalize(storage, self._freed, key).atexit = False
            if from_tokens and key in self._live:
                self._live[key].from_tokens = True
        if call := _collective_call(func, args):
            self.calls.append((self.now(), call))
        if self.scope == "block":
            self.operations += 1
            if from_tokens:
                self._count_flops(func, args, kwargs, result)
        return result

    def _count_flops(self, func: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        if "scaled_dot_product" in func.name():
            if "backward" not in func.name():
                self.attention_flops += _attention_flops(args, kwargs)
        elif formula := flop_registry.get(func.overloadpacket):
            self.matmul_flops += formula(*args, **kwargs, out_val=result)


def _attention_flops(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Count a fused attention call. torch's counter lacks the CPU kernel, and ignores causality."""
    q, k, v = args[:3]
    flops = 2 * q.shape[:3].numel() * k.shape[2] * (q.shape[3] + v.shape[3])
    is_causal = kwargs.get("is_causal") or any(arg is True for arg in args)  # its only flag
    return flops // 2 if is_causal else flops
