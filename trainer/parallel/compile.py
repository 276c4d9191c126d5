"""Compiles each block's parts. Layers share their graphs, so depth adds no compile time.

The routed experts and their dispatcher stay outside. Theirs are the only shapes that follow the
routing, so nothing is ever compiled again.
"""

from collections.abc import Sequence

import torch
from torch import nn

from meshmoe.models.attention.gqa import Attention
from meshmoe.models.decoder import Block
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.moe.router import Router
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within


def _compile(module: nn.Module, method: str, *, whole: bool = True) -> None:
    """One that is not `whole` has a collective in it, and is a graph on either side of that."""
    setattr(module, method, torch.compile(getattr(module, method), fullgraph=whole, dynamic=False))


def compile_blocks(model: nn.Module, wrapped: Sequence[str], job: Job) -> None:
    """`wrapped` are the modules that get hooks or wrappers. Those cannot be inside a graph."""
    layout = job.layout
    # Documents give attention other shapes in each micro-batch.
    local_core = layout.ring * layout.ulysses == 1 and not job.separates_documents
    local_norms = layout.tensor == 1 or job.config.model.qk_norm != "all_heads"
    own_code = job.config.model.has_own_code  # which a graph may not hold whole

    def plain_inside(name: str) -> bool:
        return not any(other != name and is_within(other, [name]) for other in wrapped)

    for name, module in model.named_modules():
        if isinstance(module, Attention) and not local_core:
            module.core = torch.compiler.disable(module.core)
        elif isinstance(module, Block):
            parts = [f"{name}.{part}" for part in ("attention_norm", "attention", "ffn_norm")]
            if layout.tensor == 1 and not any(is_within(other, parts) for other in wrapped):
                _compile(module, "attend", whole=local_core and not own_code)
            elif plain_inside(f"{name}.attention"):
                _compile(module.attention, "forward", whole=local_core and local_norms)
        elif isinstance(module, Router):
            _compile(module, "route", whole=job.balance_ranks == 1 and not own_code)
        elif isinstance(module, FeedForward) and plain_inside(name):
            _compile(module, "forward")
