"""Times one MoE layer, router included, beside the peers' with the same weights and inputs.

python -m benchmarks.layer ROUNDS [overrides]

Prints each side's seconds as JSON. Every side holds its weights in the run's precision.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.machine import clock
from benchmarks.peer_megablocks import dropless_copy
from benchmarks.rows import make_job, megablocks_obstacle, missing
from meshmoe.launch.rank import Rank
from meshmoe.models.build import use_kernels
from meshmoe.models.context import PassContext
from meshmoe.models.layers.parameters import initialise
from meshmoe.models.moe.backends import BACKENDS
from meshmoe.models.moe.layer import MoE
from meshmoe.trainer.checks.selection import choose_kernels, try_kernels
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.fsdp.units import DTYPES

_WARM_UP, _PASSES_PER_ROUND = 3, {"cpu": 5, "cuda": 20}


class OurLayer(nn.Module):
    """Our MoE layer, called as the peers' are. Unlike those, it computes the router's losses."""

    def __init__(self, job: Job, backend: str) -> None:
        super().__init__()
        config = job.config
        self.layer = MoE(config.model, 0)
        self.layer.experts.backend = BACKENDS[backend]
        use_kernels(self.layer, config.kernels)
        initialise(self.layer, seed=config.seed, std=config.model.init_std)
        batch, length = config.train.global_batch_size, config.train.seq_length
        self._context = partial(
            PassContext,
            torch.arange(length)[None],
            torch.ones(batch, length, dtype=torch.bool),
            torch.arange(batch),
            training=True,
            dtype=DTYPES[job.precision],
            aux_loss_scale=1 / (batch * length),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, self._context())


def _transformers(job: Job) -> Any:
    # Imported here, so that our own layer can be timed without transformers.
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    from benchmarks.peer import qwen3_config

    ours = OurLayer(job, "reference").layer
    block = Qwen3MoeSparseMoeBlock(qwen3_config(job.config.model, "grouped_mm"))
    with torch.no_grad():
        block.gate.weight.copy_(ours.router.weight)
        block.experts.gate_up_proj.copy_(ours.experts.w_in.flatten(1, 2))
        block.experts.down_proj.copy_(ours.experts.w_out)
    return block


def _sides(job: Job) -> dict[str, Callable[[], nn.Module] | str]:
    """Return, for each implementation, a function that builds its layer or why it cannot run."""

    def megablocks() -> nn.Module:
        return dropless_copy(_transformers(job), job.config.model, balances=False)

    sides: dict[str, Callable[[], nn.Module] | str] = {
        "meshmoe": partial(OurLayer, job, job.config.ep_plan.backend),
        "transformers": partial(_transformers, job),
    }
    if job.device_type != "cpu":
        sides["meshmoe, triton"] = missing("triton") or partial(OurLayer, job, "triton")
        sides["MegaBlocks"] = megablocks_obstacle(job.precision) or megablocks
    return sides


def timed_passes(layer: nn.Module, x: Tensor, grad_output: Tensor) -> tuple[Tensor, float, float]:
    """Return a layer's output, and the seconds of its forward and of its backward pass."""
    layer.zero_grad()
    x, grad_output = x.clone().requires_grad_(), grad_output.clone()  # a layer may work in place
    started = clock(x.device)
    out = layer(x)
    between = clock(x.device)
    out.backward(grad_output)
    return out.detach(), between - started, clock(x.device) - between


def time_layers(job: Job, rounds: int) -> dict[str, Any]:
    """Return each side's times and its output's distance from the first's, or why it has none."""
    job = choose_kernels(job, try_kernels(job, Rank()))
    device, dtype, train = torch.device(job.device_type), DTYPES[job.precision], job.config.train
    shape = train.global_batch_size, train.seq_length, job.config.model.hidden_size
    torch.manual_seed(job.config.seed)
    layers: dict[str, nn.Module] = {}
    timings: dict[str, Any] = {}
    first = None
    x, grad_output = torch.randn(2, *shape, device=device).to(dtype)
    for name, make in _sides(job).items():
        if isinstance(make, str):
            timings[name] = f"not run: {make}"
            continue
        try:
            with device:
                layer = make().to(dtype)
            out = timed_passes(layer, x, grad_output)[0].float()
        except Exception as error:  # the other sides are still worth timing
            timings[name] = f"failed: {type(error).__name__}: {error}"
            continue
        layers[name] = layer
        if first is None:
            first = out
        difference = float((out - first).norm() / first.norm())
        timings[name] = {"forward": [], "backward": [], "difference": difference}
    for number in range(-_WARM_UP, rounds * _PASSES_PER_ROUND[device.type]):
        # New tokens each time, as in training: on a CPU each new bf16 shape is compiled anew.
        x, grad_output = torch.randn(2, *shape, device=device).to(dtype)
        for name, layer in layers.items():
            _, forward, backward = timed_passes(layer, x, grad_output)
            if number >= 0:
                timings[name]["forward"].append(forward)
                timings[name]["backward"].append(backward)
    return timings


if __name__ == "__main__":
    print(json.dumps(time_layers(make_job(sys.argv[2:]), int(sys.argv[1]))))
