"""Activation offloading: moves the tensors that autograd saves to host memory, and prefetches them.

`saved_tensors_hooks` intercepts what the chosen modules save in the forward pass. The copies run on
a separate CUDA stream, so they overlap with computation. When the backward pass reaches one of
these modules, the activations of the one before it start to copy back.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from meshmoe.models.layers.module import Forward, wrap
from meshmoe.trainer.parallel.placement import local

# Tensors below this fraction of a module's input, such as a norm's statistics, stay on the device.
_MIN_SIZE_FRACTION = 1 / 8


def offload(model: nn.Module, modules: Iterable[nn.Module], device: torch.device) -> None:
    """Make each of `modules`, which are parts of `model`, offload its saved activations."""
    stream = CopyStream(device)
    earlier: list[_SavedActivations] = []  # of the current forward pass of the model

    def offloading_forward(module: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        saved = _SavedActivations(stream, module, min_bytes=args[0].nbytes * _MIN_SIZE_FRACTION)
        with saved_tensors_hooks(saved.pack, lambda unpack: unpack()):
            out = forward(*args, **kwargs)
        saved.end_forward()
        this_and_previous = [saved, *earlier[-1:]]
        earlier.append(saved)

        def prefetch(grad: Tensor) -> None:
            for activations in this_and_previous:
                activations.prefetch()

        last_output = out if isinstance(out, Tensor) else out[-1]
        last_output.register_hook(prefetch)
        return out

    def offloading(module: nn.Module, forward: Forward) -> Forward:
        return partial(offloading_forward, module, forward)

    for module in modules:
        wrap(module, partial(offloading, module))
    model.register_forward_hook(lambda *_: earlier.clear())


class CopyStream:
    """A side stream for copies between host and device. On a CPU, the copies are synchronous."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._device_module = torch.get_device_module(device)
        self._stream = self._device_module.Stream()

    def copy(self, source: Tensor, device: torch.device) -> tuple[Tensor, Any]:
        """Start copying `source` to `device`. Return the copy, and the event that marks its end."""
        pinned = device.type == "cpu" and self.device.type != "cpu"
        target = torch.empty(source.shape, dtype=source.dtype, device=device, pin_memory=pinned)
        self._stream.wait_stream(self._device_module.current_stream())
        with self._device_module.stream(self._stream):
            target.copy_(source, non_blocking=True)
        for tensor in (source, target):
            if not tensor.is_cpu:  # keep the allocator from reusing its memory during the copy
                tensor.record_stream(self._stream)
        return target, self._stream.record_event()

    def wait(self, event: Any) -> None:
        """Make the compute stream wait for a copy."""
        self._device_module.current_stream().wait_event(event)


class _OffloadedStorage:
    """One offloaded storage. Several saved tensors may be views of it, and it is copied once."""

    def __init__(self, stream: CopyStream, flat: Tensor) -> None:
        self._stream = stream
        self._on_host = True
        self._flat, self._copied = stream.copy(flat, torch.device("cpu"))

    def prefetch(self) -> None:
        """Start the copy back to the device, unless it has already started."""
        if self._on_host:
            self._flat, self._copied = self._stream.copy(self._flat, self._stream.device)
            self._on_host = False

    def view(self, shape: torch.Size, stride: tuple[int, ...], offset: Any) -> Tensor:
        """Wait for the storage to be on the device, and rebuild a saved tensor from it."""
        self.prefetch()
        self._stream.wait(self._copied)
        return self._flat.as_strided(shape, stride, offset)


class _SavedActivations:
    """The storages that one forward pass of one module has offloaded.

    Once they are prefetched, only autograd refers to them, so each is freed right after its use.
    """

    def __init__(self, stream: CopyStream, module: nn.Module, min_bytes: float) -> None:
        self._stream, self._module, self._min_bytes = stream, module, min_bytes
        self._by_storage: dict[tuple[torch.UntypedStorage, torch.dtype], _OffloadedStorage] = {}
        self._on_host: list[_OffloadedStorage] = []

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Offload a tensor that autograd saves. Return the function that restores it."""
        tensor = tensor.detach()
        if not self._should_offload(tensor):
            return tensor.detach
        storage = tensor.untyped_storage()
        key = storage, tensor.dtype
        if key not in self._by_storage:
            flat = tensor.as_strided([storage.nbytes() // tensor.element_size()], [1], 0)
            self._by_storage[key] = _OffloadedStorage(self._stream, flat)
            self._on_host.append(self._by_storage[key])
        view = self._by_storage[key].view
        return partial(view, tensor.shape, tensor.stride(), tensor.storage_offset())

    def end_forward(self) -> None:
        """Drop the references to the device's storages, so that their memory can be freed."""
        self._by_storage.clear()

    def prefetch(self) -> None:
        """Start all copies back, in reverse: the backward pass first needs what was saved last."""
        while self._on_host:
            self._on_host.pop().prefetch()

    def _should_offload(self, tensor: Tensor) -> bool:
        """Small tensors, tensors on another device and the module's weights stay where they are."""
        storage = tensor.untyped_storage()
        if storage.nbytes() < self._min_bytes or tensor.device != self._stream.device:
            return False
        weights = self._module.parameters()
        return all(storage is not local(weight).untyped_storage() for weight in weights)
