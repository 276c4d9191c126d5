"""Describes the machine that the benchmark runs on, and measures its peak matmul rate.

python -m benchmarks.machine DEVICE [PRECISION ...]
"""

import json
import platform
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version

import torch

from meshmoe.trainer.checks.devices import clock, device_name
from meshmoe.trainer.compat import has_native_bf16
from meshmoe.trainer.parallel.fsdp.units import DTYPES

_PACKAGES = ("torch", "transformers", "accelerate", "triton", "megablocks")
_SIZES = {"cpu": (512, 1024, 2048), "cuda": (2048, 4096, 8192)}
_SECONDS_PER_SHAPE = 0.7


@dataclass(frozen=True)
class Machine:
    name: str
    threads: int
    native_bf16: bool
    versions: dict[str, str]
    peaks: dict[str, float]  # FLOP/s by precision: of all the cores, or of one GPU


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOP/s of many tries, so that neither warm-up nor other load lowers it."""
    repeats = 1 if device.type == "cpu" else 10  # on a GPU, one matmul would time its launch
    best = 0.0
    for size in _SIZES[device.type]:
        left, right, out = torch.randn(3, size, size, device=device).to(dtype)
        for other in (right, right.T):
            deadline = clock(device) + _SECONDS_PER_SHAPE
            while (started := clock(device)) < deadline:
                for _ in range(repeats):
                    torch.mm(left, other, out=out)
                best = max(best, repeats * 2 * size**3 / (clock(device) - started))
        if 2 * (2 * size) ** 3 / best > _SECONDS_PER_SHAPE:  # as with emulated bf16
            break
    return best


def _versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def main() -> None:
    device, precisions = torch.device(sys.argv[1]), sys.argv[2:]
    peaks = {precision: matmul_peak(device, DTYPES[precision]) for precision in precisions}
    native = has_native_bf16(device.type)
    machine = Machine(device_name(device.type), torch.get_num_threads(), native, _versions(), peaks)
    print(json.dumps(asdict(machine)))


if __name__ == "__main__":
    main()
