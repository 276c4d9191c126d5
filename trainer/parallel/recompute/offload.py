"""Moves what modules keep for the backward pass to host memory, and fetches it back ahead.

Copies run on a stream of their own. When the backward pass reaches one module, the activations of
the module before it start to return.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from meshmoe.trainer.parallel.shards import local

_LEAST_SHARE = 1 / 8  # of a module's input. What is smaller, such as a norm's scales, stays.


class Lane:
    """Copies beside the computation. On a CPU, streams and events do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._api = device, torch.get_device_module(device)
        self._stream = self._api.Stream()

    def copy(self, source: Tensor, device: torch.device) -> tuple[Tensor, Any]:
        """The copy, and an event to wait for before reading it."""
        pinned = device.type == "cpu" and self.device.type != "cpu"
        target = torch.empty(source.shape, dtype=source.dtype, device=device, pin_memory=pinned)
        self._stream.wait_stream(self._api.current_stream())
        with self._api.stream(self._stream):
            target.copy_(source, non_blocking=True)
        for tensor in (source, target):
            if not tensor.is_cpu:  # or its memory could be given out while the copy runs
                tensor.record_stream(self._stream)
        return target, self._stream.record_event()

    def wait(self, event: Any) -> None:
        self._api.current_stream().wait_event(event)


class _Parcel:
    """One block of memory, which several kept tensors may be views of."""

    def __init__(self, lane: Lane, memory: Tensor) -> None:
        self._lane, self._away = lane, True
        self._memory, self._arrival = lane.copy(memory, torch.device("cpu"))

    def fetch(self) -> None:
        if self._away:
            self._memory, self._arrival = self._lane.copy(self._memory, self._lane.device)
            self._away = False

    def view(self, *geometry: Any) -> Tensor:
        self.fetch()
        self._lane.wait(self._arrival)
        return self._memory.as_strided(*geometry)


class _Shipment:
    """What one forward of one module keeps. Autograd owns the parcels, and frees each after use."""

    def __init__(self, lane: Lane, module: nn.Module, least_bytes: float) -> None:
        self._lane, self._module, self._least_bytes = lane, module, least_bytes
        self.by_memory: dict[tuple[torch.UntypedStorage, torch.dtype], _Parcel] = {}
        self._waiting: list[_Parcel] = []

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        storage, tensor = tensor.untyped_storage(), tensor.detach()
        weights = (local(weight).untyped_storage() for weight in self._module.parameters())
        small = storage.nbytes() < self._least_bytes
        if small or tensor.device != self._lane.device or any(storage is w for w in weights):
            return tensor.detach
        if (key := (storage, tensor.dtype)) not in self.by_memory:
            whole = tensor.as_strided([storage.nbytes() // tensor.element_size()], [1], 0)
            self.by_memory[key] = _Parcel(self._lane, whole)
            self._waiting.append(self.by_memory[key])
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        return partial(self.by_memory[key].view, *geometry)

    def fetch(self) -> None:
        while self._waiting:  # the last to be kept is the first to be needed
            self._waiting.pop().fetch()


def offload(model: nn.Module, chosen: Iterable[nn.Module], device: torch.device) -> None:
    lane = Lane(device)
    sent: list[_Shipment] = []  # by this forward pass of the model

    def offloading(module: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args)
        shipment = _Shipment(lane, module, args[0].nbytes * _LEAST_SHARE)
        with saved_tensors_hooks(shipment.pack, lambda unpack: unpack()):
            out = forward(*args)
        shipment.by_memory.clear()
        wanted = [shipment, *sent[-1:]]
        sent.append(shipment)

        def fetch(_: Tensor) -> None:
            for one in wanted:
                one.fetch()

        (out if isinstance(out, Tensor) else out[-1]).register_hook(fetch)
        return out

    for module in chosen:
        module.forward = partial(offloading, module, module.forward)
    model.register_forward_hook(lambda *_: sent.clear())
