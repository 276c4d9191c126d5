"""Applies `torch.compile` to the regions that modules declare.

Layers share their graphs, so depth adds no compile time. The routed experts and their dispatcher
declare none: theirs are the only shapes that depend on the routing, so nothing ever recompiles.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from meshmoe.models.layers.module import style_of, wrap
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within


def has_static_attention(job: Job) -> bool:
    """Return whether the attention core fits in a graph: no collectives, documents or sinks."""
    is_local = job.layout.ring * job.layout.ulysses == 1
    return is_local and not (job.separates_documents or job.config.model.attention_sinks)


def compile_regions(model: nn.Module, wrapped: Sequence[str], job: Job) -> None:
    """Compile each outermost region that calls none of the `wrapped` modules.

    Those get hooks or wrappers, which cannot be inside a graph.
    """
    config = job.config.model
    reduces = job.layout.tensor > 1 and (config.qk_norm == "all_heads" or config.fc_type == "fp8")
    has_collectives = reduces or job.balance_ranks > 1 or not has_static_attention(job)
    # Where no graph break is expected, make one an error, so that it cannot cost speed unnoticed.
    fullgraph = not (has_collectives or config.has_custom_code or config.recurrent_shapes)
    compiled = partial(torch.compile, fullgraph=fullgraph, dynamic=False)

    inside_a_graph: list[str] = []
    for name, module in model.named_modules():
        if (region := style_of(module).compile) is None or is_within(name, inside_a_graph):
            continue
        children = region.children or [child for child, _ in module.named_children()]
        called = [f"{name}.{child}" for child in children]
        if any(is_within(other, called) for other in wrapped):
            continue
        inside_a_graph += called
        if region.method == "forward":
            wrap(module, compiled)
        else:
            setattr(module, region.method, compiled(getattr(module, region.method)))
