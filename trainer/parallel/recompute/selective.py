"""Selective recompute: drop the outputs of norms, RoPE and activations, and keep the rest.

No module runs again. Where autograd would save a cheap operation's output, it saves the function
and its inputs, which it was keeping anyway. So no matmul and no collective can run twice.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from meshmoe.models.layers.module import Forward

Recompute = Callable[[], Tensor]

# Keyed by an output's storage, so that a view of the output is recognised too.
_recomputes: weakref.WeakKeyDictionary[torch.UntypedStorage, Recompute]
_recomputes = weakref.WeakKeyDictionary()


def run_and_record(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call a cheap, pure function, and record how to compute its output again."""
    if not torch.is_grad_enabled():
        return function(*args)
    if torch.compiler.is_compiling():  # the compiler does the same for a checkpointed function
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
    result = function(*args)
    # FSDP may have freed a norm's weight by the time that the norm's output is needed.
    kept = [arg.detach().clone() if isinstance(arg, nn.Parameter) else arg for arg in args]
    _recomputes[result.untyped_storage()] = partial(function, *kept)
    return result


def _pack(tensor: Tensor) -> Recompute:
    if (recompute := _recomputes.get(tensor.untyped_storage())) is None:
        # Detach now: a node that saves its own output with its grad_fn would never be freed.
        return tensor.detach().detach
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: recompute().as_strided(*view)


@torch.no_grad()
def _unpack(recompute: Recompute) -> Tensor:
    return recompute()


def drop_cheap_results(forward: Forward) -> Forward:
    """Wrap the model's forward pass, so that autograd saves no output of `run_and_record`."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with saved_tensors_hooks(_pack, _unpack):
            return forward(*args, **kwargs)

    return wrapped
