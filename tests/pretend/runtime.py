"""Emulates `torch.cuda`: devices, streams, events and memory statistics."""

import contextlib
import time
from types import SimpleNamespace

import torch

from tests.pretend.machine import machine, shim
from tests.pretend.memory import allocator
from tests.pretend.syncs import host_waits


class Event:
    """Work is done when its call returns, so an event's time is the host's."""

    def __init__(self, enable_timing=False, **_):
        self._timed, self._seconds = enable_timing, None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        host_waits("Event.synchronize")

    def elapsed_time(self, end):
        if not (self._timed and end._timed) or None in (self._seconds, end._seconds):
            raise RuntimeError("Both events must be recorded, with enable_timing=True.")
        return 1e3 * (end._seconds - self._seconds)


class Stream(contextlib.nullcontext):
    def __init__(self, device=None, priority=0):
        super().__init__(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def query(self):
        return True

    def synchronize(self):
        host_waits("Stream.synchronize")


def _exchange_device(index):
    if index >= machine().gpus:
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    before = shim().current_device()
    if index >= 0:
        shim().set_device(index)
    return before


def _set_device(device):
    _exchange_device(torch.cuda._get_device_index(device))


def _properties(device=None):
    card = machine().card
    return SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory,
        multi_processor_count=machine().multiprocessors,
        shared_memory_per_block_optin=card.shared_memory,
        L2_cache_size=2**20,  # a benchmark clears that much between runs
        warp_size=32,
        uuid=f"pretended-{torch.cuda._get_device_index(device, optional=True)}",
    )


def _memory_stats(device=None):
    counts = {"current": allocator.held, "peak": allocator.peak}
    kinds = "allocated_bytes", "reserved_bytes", "active_bytes"
    return {f"{kind}.all.{when}": size for kind in kinds for when, size in counts.items()}


def install():
    only_stream = Stream()
    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "_lazy_init": lambda: None,
        "device_count": lambda: machine().gpus,
        "current_device": lambda: shim().current_device(),
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "Event": Event,
        "Stream": Stream,
        "stream": contextlib.nullcontext,
        "current_stream": lambda device=None: only_stream,
        "default_stream": lambda device=None: only_stream,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: host_waits("synchronize"),
        "reset_peak_memory_stats": lambda device=None: allocator.reset_peak(),
        "memory_stats": _memory_stats,
        "mem_get_info": lambda device=None: (
            machine().card.memory - allocator.held,
            machine().card.memory,
        ),
        "empty_cache": lambda: None,
        # Random numbers come from the CPU's generator, which torch.manual_seed seeds too.
        "manual_seed": lambda seed: None,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device="cuda": torch.get_rng_state(),
        "set_rng_state": lambda state, device="cuda": torch.set_rng_state(state),
    }
    vars(torch.cuda).update(replacements)
    torch.cuda.memory.memory_stats = _memory_stats
    torch.accelerator.synchronize = torch.cuda.synchronize
    torch.Generator = _Generator


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator()
