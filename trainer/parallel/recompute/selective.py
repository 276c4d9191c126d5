"""Selective recompute: keeps the results of products and collectives, and not those of norms,
rotations and activations.

No module runs again. Where autograd would keep a cheap result, it keeps the recipe, whose inputs
it was keeping anyway. So no product and no all-to-all can run twice.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from meshmoe.models.basic import Pointwise, RMSNorm

Recipe = Callable[[], Tensor]

# By the memory of the result, so that a view of it is known too.
_recipes: weakref.WeakKeyDictionary[torch.UntypedStorage, Recipe] = weakref.WeakKeyDictionary()


def _run_and_remember(function: Callable[..., Tensor], *args: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*args)
    if torch.compiler.is_compiling():  # the compiler does the same with what is marked so
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
    result = function(*args)
    # FSDP may have freed a norm's weight by the time that the norm's result is wanted.
    kept = [arg.detach().clone() if isinstance(arg, nn.Parameter) else arg for arg in args]
    _recipes[result.untyped_storage()] = partial(function, *kept)
    return result


def _pack(tensor: Tensor) -> Recipe:
    if (recipe := _recipes.get(tensor.untyped_storage())) is None:
        return tensor.detach().detach  # with its node, a tensor that the node keeps never goes
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: recipe().as_strided(*view)


@torch.no_grad()
def _unpack(recipe: Recipe) -> Tensor:
    return recipe()


def recompute_selectively(model: nn.Module, chosen: Iterable[nn.Module]) -> None:
    for module in (inner for outer in chosen for inner in outer.modules()):
        if isinstance(module, Pointwise):
            module.run_cheap = _run_and_remember
        if isinstance(module, RMSNorm):  # a fused kernel would bypass `run_cheap`
            module.alone = True
    forward = model.forward

    def forgetful_forward(*args: Any, **kwargs: Any) -> Any:
        with saved_tensors_hooks(_pack, _unpack):
            return forward(*args, **kwargs)

    model.forward = forgetful_forward
