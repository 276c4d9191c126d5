"""Caches the results of kernel trials on disk, in one file per workload and kind of GPU.

A file's name is a hash of everything that a result depends on, so an entry is never invalidated:
after a change of GPU, library or source, it is simply not found.
"""

import contextlib
import functools
import hashlib
import json
import os
import secrets
from dataclasses import asdict
from pathlib import Path

import torch

from meshmoe.launch.slurm.snapshot import IMPORT_ROOT
from meshmoe.trainer.cache import cache_folder
from meshmoe.trainer.checks.devices import versions
from meshmoe.trainer.checks.result import Result

# The source files of the kernels, their launches and their checks.
_SOURCES = (
    "models/**/*.py",
    "trainer/checks/**/*.py",
    "trainer/compat.py",
    "trainer/optim/**/*.py",
    "trainer/parallel/context/*.py",
    "trainer/parallel/expert/*.py",
)
# An exception, a hang or a lack of memory may be transient, so those are not cached.
_CACHED_OUTCOMES = "passed", "wrong", "crashed", "skipped"


def folder() -> Path:
    return cache_folder() / "kernels"


@functools.cache
def _source_digest() -> str:
    files = sorted(file for pattern in _SOURCES for file in (IMPORT_ROOT / "meshmoe").glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def describe(device: torch.device) -> str:
    """Identify the kind of a GPU without creating a CUDA context on it.

    The SM count tells a MIG slice from the full GPU.
    """
    card = torch.get_device_module(device).get_device_properties(device.index)
    return f"{card.name}, sm{card.major}{card.minor}, {card.multi_processor_count} SMs"


class Entry:
    """The cached results of all candidate kernels on one workload."""

    def __init__(self, device: torch.device, precisions: list[str], workload: str) -> None:
        self._about = {
            "device": describe(device),
            "versions": versions(),
            "interpreted": os.environ.get("TRITON_INTERPRET") == "1",
            "source": _source_digest(),
            "precisions": precisions,
            "workload": workload,
        }
        digest = hashlib.sha256(json.dumps(self._about).encode()).hexdigest()
        self._path = folder() / f"{digest[:24]}.json"

    def read(self) -> dict[str, Result]:
        """Return the results by kernel. A file that is missing or damaged has none."""
        try:
            rows = json.loads(self._path.read_bytes())["results"]
            results = {kernel: Result(**row) for kernel, row in rows.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {}
        return {
            kernel: result
            for kernel, result in results.items()
            if result.outcome in _CACHED_OUTCOMES
            and result.passed == isinstance(result.seconds, float)
        }

    def write(self, results: dict[str, Result]) -> None:
        """Replace the file atomically, as several jobs may share the cache."""
        rows = {
            kernel: asdict(result)
            for kernel, result in results.items()
            if result.outcome in _CACHED_OUTCOMES
        }
        temporary = self._path.with_name(f".{secrets.token_hex(8)}")
        try:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps(self._about | {"results": rows}, indent=1) + "\n")
            temporary.replace(self._path)
        except OSError:  # then the kernels are tried again next time
            with contextlib.suppress(OSError):
                temporary.unlink()
