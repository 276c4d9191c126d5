"""Activation checkpointing (Chen et al., 2016) of a module, or of a group of layers.

The second forward pass reuses the first's routing and split sizes, and skips the experts'
down-projection where no gradient needs its output. See `meshmoe.models.recomputation`.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Decoder, run_layers
from meshmoe.models.layers.module import Forward, last_summand, wrap
from meshmoe.models.recomputation import Recomputation

LastSummands = dict[nn.Module, nn.Module | None]


def last_summands(model: nn.Module) -> LastSummands:
    """Map each module to the submodule whose output recompute may skip, or to None.

    A user's hook may do anything with that output, so a hooked module has none. Call this before
    the plans add their hooks and wrappers, which save no activation.
    """
    return {module: last_summand(module) for module in model.modules()}


def _checkpointed(
    forward: Forward, last: nn.Module | None, use_reentrant: bool, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    region = Recomputation(last)
    # Reentrant checkpointing tracks only positional tensors, so keyword arguments become those.
    count, keywords = len(args), list(kwargs)

    def run(_: Tensor, *inputs: Any) -> Any:
        with region.running():
            return forward(*inputs[:count], **dict(zip(keywords, inputs[count:], strict=True)))

    # It also drops the weights' gradients unless some input needs one, and token ids do not.
    needs_grad = torch.empty(0, requires_grad=True)
    inputs = needs_grad, *args, *kwargs.values()
    # The model draws on no random state, so there is none to preserve.
    return checkpoint(run, *inputs, use_reentrant=use_reentrant, preserve_rng_state=False)


def recompute(module: nn.Module, last: LastSummands, *, use_reentrant: bool) -> None:
    """Save only the module's inputs, and run it again in the backward pass."""
    wrap(module, lambda forward: partial(_checkpointed, forward, last[module], use_reentrant))


def recompute_in_groups(
    model: Decoder,
    chosen: Sequence[nn.Module],
    size: int,
    last: LastSummands,
    *,
    use_reentrant: bool,
) -> None:
    """Checkpoint each `size` consecutive `chosen` layers together, saving one input for them."""

    def run_blocks(layers: Sequence[nn.Module], x: Tensor, context: PassContext) -> Tensor:
        for is_chosen, members in itertools.groupby(layers, chosen.__contains__):
            consecutive = list(members)
            for first in range(0, len(consecutive), size):
                group = consecutive[first : first + size]
                forward = partial(run_layers, group)
                if is_chosen:
                    forward = partial(_checkpointed, forward, last[group[-1]], use_reentrant)
                x = forward(x, context)
        return x

    model.run_blocks = run_blocks
