"""Which device a rank has, and how long work takes on it."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch

from meshmoe.launch.rank import Rank
from meshmoe.models.attention.kernels import cudnn_version

_ROUNDS, _SECONDS_A_ROUND, _MOST_CALLS_A_ROUND = 5, 0.02, 50


def device_of(rank: Rank, device_type: str) -> torch.device:
    """Return the device that `joined` gives this rank, without opening it."""
    if device_type == "cpu":
        return torch.device(device_type)
    shown = torch.get_device_module(device_type).device_count()
    return torch.device(device_type, rank.local_index % shown)


def device_name(device_type: str, index: int | None = 0) -> str:
    if device_type != "cpu":
        return torch.get_device_module(device_type).get_device_name(index)
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def versions() -> dict[str, str]:
    """Return those of the software that a kernel's result and speed depend on."""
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
    """Return the time once the device has done all that it was given."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def seconds_of(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Time `calls` calls in a row, so that launches overlap the device's work as in a run."""
    started = clock(device)
    for _ in range(calls):
        work()
    return (clock(device) - started) / calls


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Take the best of several rounds: whatever else runs on the machine only adds time."""
    once = seconds_of(work, device)
    if once > _ROUNDS * _SECONDS_A_ROUND * 2:
        return once
    calls = max(1, min(_MOST_CALLS_A_ROUND, int(_SECONDS_A_ROUND / once)))
    return min(seconds_of(work, device, calls) for _ in range(_ROUNDS))
