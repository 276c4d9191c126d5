"""Recomputes a module's forward in the backward pass."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute(module: nn.Module, *, use_reentrant: bool) -> None:
    """Wraps the method, not the module, so no name changes and FSDP's hooks stay outside."""
    forward = module.forward

    def run(_: torch.Tensor, *args: Any) -> Any:
        return forward(*args)

    def recomputed_forward(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args)
        # The reentrant kind drops the weights' gradients unless some input needs one (token ids
        # do not). The model draws on no random state, so there is none to preserve.
        anchor = torch.empty(0, requires_grad=True)
        return checkpoint(run, anchor, *args, use_reentrant=use_reentrant, preserve_rng_state=False)

    module.forward = recomputed_forward
