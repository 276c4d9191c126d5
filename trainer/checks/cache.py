"""Remembers the results of kernel trials, in a file for each operation, shape and machine."""

import contextlib
import functools
import hashlib
import json
import os
import secrets
from dataclasses import asdict
from pathlib import Path

import torch

from meshmoe.launch.slurm.snapshot import HOME
from meshmoe.trainer.cache import cache_folder
from meshmoe.trainer.checks.devices import versions
from meshmoe.trainer.checks.result import Result

# All that a kernel, its launch or its check is made of.
_SOURCES = (
    *("models/**/*.py", "trainer/checks/**/*.py", "trainer/compat.py"),
    *(f"trainer/parallel/{name}.py" for name in ("context/*", "expert/*")),
)
# An exception, a hang or a lack of memory may be the machine's doing, so those are tried again.
_LASTING = "passed", "wrong", "crashed", "skipped"


def folder() -> Path:
    return cache_folder() / "kernels"


@functools.cache
def _source_digest() -> str:
    files = sorted(file for pattern in _SOURCES for file in (HOME / "meshmoe").glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def describe(device: torch.device) -> str:
    """Tell GPUs apart without opening one. A MIG slice has fewer multiprocessors."""
    card = torch.get_device_module(device).get_device_properties(device.index)
    return f"{card.name}, sm{card.major}{card.minor}, {card.multi_processor_count} SMs"


class Entry:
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
            kernel: one
            for kernel, one in results.items()
            if one.outcome in _LASTING and one.passed == isinstance(one.seconds, float)
        }

    def write(self, results: dict[str, Result]) -> None:
        """Each writer renames a file of its own, so a reader finds one writer's whole content."""
        rows = {kernel: asdict(one) for kernel, one in results.items() if one.outcome in _LASTING}
        aside = self._path.with_name(f".{secrets.token_hex(8)}")
        try:
            aside.parent.mkdir(parents=True, exist_ok=True)
            aside.write_text(json.dumps(self._about | {"results": rows}, indent=1) + "\n")
            aside.replace(self._path)
        except OSError:  # then the kernels are tried again next time
            with contextlib.suppress(OSError):
                aside.unlink()
