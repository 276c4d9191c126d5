"""Compiles each block's parts. Layers share their graphs, so depth adds no compile time.

The routed experts and their dispatcher stay outside. Theirs are the only shapes that follow the
routing, so nothing is ever compiled again.
"""

from collections.abc import Sequence

import torch
from torch import nn

from models.decoder import Block
from models.feed_forward import FeedForward
from models.moe.router import Router
from trainer.patterns import is_within


def _compile(module: nn.Module, method: str) -> None:
    setattr(module, method, torch.compile(getattr(module, method), fullgraph=True, dynamic=False))


def compile_blocks(model: nn.Module, wrapped: Sequence[str]) -> None:
    """`wrapped` are the modules that get hooks or wrappers. Those cannot be inside a graph."""

    def plain_inside(name: str) -> bool:
        return not any(other != name and is_within(other, [name]) for other in wrapped)

    for name, module in model.named_modules():
        if isinstance(module, Block):
            parts = [f"{name}.{part}" for part in ("attention_norm", "attention", "ffn_norm")]
            if not any(is_within(other, parts) for other in wrapped):
                _compile(module, "attend")
            elif plain_inside(f"{name}.attention"):
                _compile(module.attention, "forward")
        elif isinstance(module, Router):
            _compile(module, "route")
        elif isinstance(module, FeedForward) and plain_inside(name):
            _compile(module, "forward")
