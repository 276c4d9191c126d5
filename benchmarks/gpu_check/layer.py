"""Time one MoE layer on one backend, at the shapes for which H100 rates are published.

python -m benchmarks.gpu_check.layer BACKEND [--small]

The published rates are read off the chart of SonicMoE's authors.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.layer import OurLayer, timed_passes
from benchmarks.report import flop_rate
from benchmarks.rows import make_job
from meshmoe.models.flops import moe_layer_flops
from meshmoe.models.moe.backends import BACKENDS, reference
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.parallel.fsdp.units import DTYPES

Rates = tuple[float, float]  # TFLOP/s, forward and backward


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    published: dict[str, Rates]
    experts: int = 128
    top_k: int = 8


class Measured(NamedTuple):
    forward: float  # FLOP/s
    backward: float
    error: float  # of the output, relative to the reference backend's
    bound: float


SHAPES = (
    Shape(24_576, 1536, 256, {"ScatterMoE": (205, 210), "SonicMoE": (365, 405)}),
    Shape(32_768, 4096, 512, {"ScatterMoE": (325, 305), "SonicMoE": (500, 510)}),
)
_SMALL = (Shape(128, 64, 32, {}, experts=4, top_k=2),)
_WARM_UP, _PASSES, _SMALL_PASSES = 3, 20, 2
_SEQUENCES = 2


def _job(shape: Shape, backend: str) -> Job:
    """Return the layer's job. Triton's experts get Triton's router, and the others torch's."""
    kernels = "triton" if backend.startswith("triton") else "torch"
    settings = {
        "parallel.world_size": 1,
        "eval.every": 0,
        "model.hidden_size": shape.hidden,
        "model.moe.num_experts": shape.experts,
        "model.moe.top_k": shape.top_k,
        "model.moe.ffn_hidden_size": shape.width,
        "train.global_batch_size": _SEQUENCES,
        "train.seq_length": shape.tokens // _SEQUENCES,
        "kernels.router": kernels,
    }
    return make_job([f"{key}={value}" for key, value in settings.items()])


def measure(shape: Shape, backend: str, passes: int) -> Measured:
    """Time the layer, and compare its output with the reference backend's."""
    job = _job(shape, backend)
    device, dtype = torch.device(job.device_type), DTYPES[job.precision]
    torch.manual_seed(job.config.seed)
    size = _SEQUENCES, shape.tokens // _SEQUENCES, shape.hidden
    x, grad_output = torch.randn(2, *size, device=device).to(dtype)
    with device:
        layer = OurLayer(job, backend).to(dtype)
    for _ in range(min(_WARM_UP, passes)):
        out = timed_passes(layer, x, grad_output)[0].float()
    seconds = [timed_passes(layer, x, grad_output)[1:] for _ in range(passes)]
    forward, backward = map(statistics.median, zip(*seconds, strict=True))
    layer.layer.experts.backend = reference
    with torch.no_grad():
        expected = layer(x).float()
    error = float((out - expected).norm() / expected.norm())
    # This catches a fault that only a large shape shows. The doctor has the tight bounds.
    bound = max(4 * torch.finfo(dtype).eps, 1e-4)
    flops = moe_layer_flops(job.config.model) * shape.tokens
    return Measured(flops / 3 / forward, 2 * flops / 3 / backward, error, bound)


def lines(shape: Shape, backend: str, measured: Measured) -> Iterator[str]:
    """Yield a table of the measured rates beside the published ones."""
    yield (
        f"{shape.tokens:,} tokens, hidden {shape.hidden}, top-{shape.top_k} of {shape.experts} "
        f"experts {shape.width} wide, router included"
    )
    ours = measured.forward, measured.backward
    rows = [["", "forward", "backward", ""], [f"{backend}, measured", *map(flop_rate, ours), ""]]
    for name, rates in shape.published.items():
        theirs = [1e12 * rate for rate in rates]
        ratios = " and ".join(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
        label = f"{name}, published, H100"
        rows.append([label, *map(flop_rate, theirs), f"ours over it: {ratios}"])
    yield from table(rows, "lrrl")
    yield f"distance from the reference backend: {measured.error:.1e}, at most {measured.bound:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--small", action="store_true", help="one small shape instead")
    args = parser.parse_args()
    summary, correct = [], True
    for shape in _SMALL if args.small else SHAPES:
        measured = measure(shape, args.backend, _SMALL_PASSES if args.small else _PASSES)
        print(*lines(shape, args.backend, measured), "", sep="\n", flush=True)
        rates = f"{flop_rate(measured.forward)} forward, {flop_rate(measured.backward)} backward"
        within = measured.error <= measured.bound
        summary.append(f"hidden {shape.hidden}: {rates if within else 'WRONG output'}")
        correct &= within
    print("; ".join(summary))
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
