"""Identifies a rank's device and software versions, and times work on the device."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch

from meshmoe.launch.rank import Rank
from meshmoe.models.attention.kernels import cudnn_version

_ROUNDS, _SECONDS_PER_ROUND, _MAX_CALLS_PER_ROUND = 5, 0.02, 50


def device_of(rank: Rank, device_type: str) -> torch.device:
    """Return the device that this rank will train on, without creating a CUDA context."""
    if device_type == "cpu":
        return torch.device(device_type)
    visible = torch.get_device_module(device_type).device_count()
    return torch.device(device_type, rank.local_index % visible)


def device_name(device_type: str, index: int | None = 0) -> str:
    """Return the model name of a GPU or of the CPU."""
    if device_type != "cpu":
        return torch.get_device_module(device_type).get_device_name(index)
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def versions() -> dict[str, str]:
    """Return the versions of the software that a kernel's result and speed depend on."""
    found = {"torch": str(torch.__version__)}
    for package in ("triton", "megablocks", "flash_attn_3"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    if torch.version.cuda:
        found |= {"CUDA": torch.version.cuda, "cuDNN": str(cudnn_version() or "unusable")}
    with contextlib.suppress(OSError):
        found["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return found


def clock(device: torch.device) -> float:
    """Synchronise with the device, and return the time."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def seconds_of(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Return the mean time of back-to-back calls, whose launches overlap as they do in a run."""
    started = clock(device)
    for _ in range(calls):
        work()
    return (clock(device) - started) / calls


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the best time of several rounds: other load on the machine only adds time."""
    once = seconds_of(work, device)
    if once > _ROUNDS * _SECONDS_PER_ROUND * 2:
        return once
    calls = max(1, min(_MAX_CALLS_PER_ROUND, int(_SECONDS_PER_ROUND / once)))
    return min(seconds_of(work, device, calls) for _ in range(_ROUNDS))
