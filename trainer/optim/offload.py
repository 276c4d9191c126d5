"""Keeps part of the optimizer state in host memory, and streams it through the device.

The update still runs on the device, a chunk at a time, so offload changes no bit of it. Copies in
and copies out each have a stream, and the chunks take turns in three staging buffers. So while one
chunk is updated, the next arrives and the previous one leaves. The host runs ahead of the device,
so a step's first chunks arrive under its backward pass.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshmoe.trainer.config.train import OFFLOAD_BUFFERS, OFFLOAD_BYTES
from meshmoe.trainer.optim.state import Stored

_ALIGNMENT = 256  # bytes, of each tensor in a buffer
_PADDING = 4 * _ALIGNMENT  # for two states, each with its scales


def choose_offloaded(sizes: Mapping[str, float], fraction: float) -> set[str]:
    """Choose tensors, largest first, whose sizes come as near to `fraction` of all as fits."""
    chosen, room = set(), fraction * sum(sizes.values())
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if 0 < sizes[name] <= room:
            chosen.add(name)
            room -= sizes[name]
    return chosen


def buffer_bytes(largest: float) -> int:
    """Return the size of a staging buffer, given the most bytes of state that a shard offloads."""
    return int(min(largest, OFFLOAD_BYTES)) + _PADDING


@dataclass
class _Buffer:
    memory: Tensor
    freed: Any = None  # the event that marks the end of its last copy to the host


class StateStreamer:
    """Lends device copies of host state. On a CPU it makes the same copies, synchronously."""

    def __init__(self, device: torch.device, largest: float) -> None:
        self._device_module = module = torch.get_device_module(device)
        self._inbound, self._outbound = module.Stream(), module.Stream()
        size = buffer_bytes(largest)
        memory = [
            torch.empty(size, dtype=torch.uint8, device=device) for _ in range(OFFLOAD_BUFFERS)
        ]
        self._buffers = itertools.cycle(map(_Buffer, memory))
        # The allocator may have handed out memory that earlier kernels are still using.
        self._inbound.wait_stream(module.current_stream())

    @contextlib.contextmanager
    def on_device(self, states: Sequence[Stored]) -> Iterator[list[Stored]]:
        """Yield copies of flat host states, and write them back. The host waits for neither."""
        buffer, compute = next(self._buffers), self._device_module.current_stream()
        host = [tensor for state in states for tensor in state.tensors]
        copies, start = [], 0
        for tensor in host:
            copies.append(buffer.memory[start : start + tensor.nbytes].view(tensor.dtype))
            start += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        if buffer.freed is not None:
            self._inbound.wait_event(buffer.freed)
        self._copy(self._inbound, copies, host)
        compute.wait_stream(self._inbound)
        unused = iter(copies)
        yield [Stored(*itertools.islice(unused, len(state.tensors))) for state in states]
        self._outbound.wait_stream(compute)
        self._copy(self._outbound, host, copies)
        buffer.freed = self._outbound.record_event()

    def _copy(self, stream: Any, targets: list[Tensor], sources: list[Tensor]) -> None:
        with self._device_module.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    def finish(self) -> None:
        """End a step: whatever the device does next finds the host's state complete."""
        self._inbound.wait_stream(self._outbound)
        self._device_module.current_stream().wait_stream(self._outbound)
