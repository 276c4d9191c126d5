"""Recomputes a module's forward, or that of a group of layers, in the backward pass.

The second pass reuses the first's routing and split sizes, and skips the last down-projection.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Block, Decoder, in_turn
from meshmoe.models.hooks import is_hooked
from meshmoe.models.moe.experts import Experts
from meshmoe.models.moe.layer import MoE
from meshmoe.models.recomputation import Recomputation

LastExperts = dict[nn.Module, nn.Module]


def last_experts(model: nn.Module) -> LastExperts:
    """Map each module to the experts whose output reaches its own through sums alone, if any do.

    A user's class or hook may do anything with that output, so only our own plain modules count.
    Call it before the plans add their hooks, which keep no activation.
    """

    def inside(module: nn.Module | None) -> nn.Module | None:
        if module is None or is_hooked(module):
            return None
        forward = type(module).forward
        for ours, inner in ((Block, "moe"), (MoE, "experts")):
            if forward is ours.forward:
                return inside(getattr(module, inner))
        return module if forward is Experts.forward else None

    return {module: last for module in model.modules() if (last := inside(module)) is not None}


def _recomputed(
    forward: Callable[..., Any], last: nn.Module | None, use_reentrant: bool, *args: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args)
    region = Recomputation(last)

    def run(_: Tensor, *inputs: Any) -> Any:
        with region.running():
            return forward(*inputs)

    # The reentrant kind drops the weights' gradients unless some input needs one (token ids do
    # not). The model draws on no random state, so there is none to preserve.
    needs_grad = torch.empty(0, requires_grad=True)
    return checkpoint(run, needs_grad, *args, use_reentrant=use_reentrant, preserve_rng_state=False)


def recompute(module: nn.Module, last: LastExperts, *, use_reentrant: bool) -> None:
    """Wraps the method, not the module, so no name changes and FSDP's hooks stay outside."""
    module.forward = partial(_recomputed, module.forward, last.get(module), use_reentrant)


def recompute_in_groups(
    model: Decoder,
    layers: Sequence[nn.Module],
    size: int,
    last: LastExperts,
    *,
    use_reentrant: bool,
) -> None:
    """Each `size` consecutive ones of `layers` keep one input between them."""

    def run_blocks(blocks: Sequence[nn.Module], x: Tensor, context: PassContext) -> Tensor:
        for chosen, members in itertools.groupby(blocks, layers.__contains__):
            run = list(members)
            for first in range(0, len(run), size):
                group = run[first : first + size]
                forward = partial(in_turn, group)
                if chosen:
                    forward = partial(_recomputed, forward, last.get(group[-1]), use_reentrant)
                x = forward(x, context)
        return x

    model.run_blocks = run_blocks
