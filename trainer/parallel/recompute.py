"""Recomputes a module's forward, or that of a group of layers, in the backward pass."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.context import PassContext
from models.decoder import Decoder, in_turn


def _recomputed(forward: Callable[..., Any], use_reentrant: bool, *args: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args)
    # The reentrant kind drops the weights' gradients unless some input needs one (token ids do
    # not). The model draws on no random state, so there is none to preserve.
    return checkpoint(
        lambda _, *inputs: forward(*inputs),
        torch.empty(0, requires_grad=True),
        *args,
        use_reentrant=use_reentrant,
        preserve_rng_state=False,
    )


def recompute(module: nn.Module, *, use_reentrant: bool) -> None:
    """Wraps the method, not the module, so no name changes and FSDP's hooks stay outside."""
    module.forward = partial(_recomputed, module.forward, use_reentrant)


def recompute_in_groups(
    model: Decoder, layers: Sequence[nn.Module], size: int, *, use_reentrant: bool
) -> None:
    """Each `size` consecutive ones of `layers` keep one input between them."""

    def run_blocks(blocks: Sequence[nn.Module], x: Tensor, context: PassContext) -> Tensor:
        for chosen, members in itertools.groupby(blocks, layers.__contains__):
            run = list(members)
            for first in range(0, len(run), size):
                group = partial(in_turn, run[first : first + size])
                x = _recomputed(group, use_reentrant, x, context) if chosen else group(x, context)
        return x

    model.run_blocks = run_blocks
