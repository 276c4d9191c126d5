"""Measures how the time and memory of the recurrent mixers grow with the sequence length.

python -m benchmarks.recurrent [--length 2048]

One layer runs forward and backward at that length and at ten times it, beside softmax attention.
"""

import argparse
import time

import torch
from torch import Tensor, nn

from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.models.build import unsharded_model
from meshmoe.models.config import ModelConfig, MoEConfig
from meshmoe.trainer.planner.probe.tracer import Timeline

_HIDDEN, _ROUNDS = 256, 3


def _model(mixer: str) -> nn.Module:
    config = ModelConfig(
        hidden_size=_HIDDEN,
        num_layers=1,
        token_mixers=[mixer],  # type: ignore[list-item]
        single_sublayer=True,
        vocab_size=2,
        moe=MoEConfig(num_experts=0),
    )
    return unsharded_model(config, torch.device("cpu"), seed=0)


def _measure(model: nn.Module, tokens: Tensor) -> tuple[float, int]:
    """Return the best seconds of a forward and backward pass, and its peak bytes of tensors."""
    seconds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        model.logits(tokens).sum().backward()  # type: ignore[operator]
        seconds.append(time.perf_counter() - started)
    with Timeline() as timeline:
        model.logits(tokens).sum().backward()  # type: ignore[operator]
    return min(seconds), max(map(sum, timeline.levels("block")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048)
    length = parser.parse_args().length
    keep_freed_memory()
    for mixer in ("delta_net", "mamba", "attention"):
        model = _model(mixer)
        short, long = (_measure(model, torch.randint(2, (1, n))) for n in (length, 10 * length))
        print(
            f"{mixer:<10} {short[0] * 1e3:,.0f} -> {long[0] * 1e3:,.0f} ms "
            f"({long[0] / short[0]:.1f} x), {short[1] / 1e6:,.0f} -> {long[1] / 1e6:,.0f} MB "
            f"({long[1] / short[1]:.1f} x)",
            flush=True,
        )


if __name__ == "__main__":
    main()
