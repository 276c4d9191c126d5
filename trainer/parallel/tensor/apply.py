"""The collectives of tensor parallelism (Shoeybi et al., 2019), around modules of each style.

With sequence parallelism (Korthikanti et al., 2022), the hidden states between modules are sharded
by sequence. Without it, they are replicated. Each style gets this on its way in and out:

| module                | given a shard of tokens    | given all tokens        |
|-----------------------|----------------------------|-------------------------|
| embedding             | -, reduce_scatter          | -, all_reduce           |
| sharded mixer or MLP  | all_gather, reduce_scatter | -, all_reduce           |
| replicated mixer      | all_gather, local chunk    | -                       |
| MoE, replicated MLP   | -                          | local chunk, all_gather |
| norm outside the plan | all_gather, local chunk    | -                       |
| head                  | all_gather, -              | -                       |

So each token has one owner in the MoE layer, and the experts never see a token twice. The table
holds for nested modules too: shared experts are given a shard, as they lie inside the MoE layer.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from meshmoe.models.context import PassContext
from meshmoe.models.layers.module import Forward, Wrapper, style_of
from meshmoe.models.runtime import TensorGroup
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.mesh import Axis
from meshmoe.trainer.parallel.tensor.plan import TensorSelection, parent_of, residual_norms

_TOKEN_DIM = -2  # of [B, S, H] and of [T, H]

Collective = Callable[[Tensor], Tensor]


def tensor_group(axis: Axis) -> TensorGroup:
    """Describe the tensor axis to the modules that run a collective inside themselves."""
    all_reduce = torch.compiler.disable(partial(collectives.all_reduce, axis=axis))
    all_gather = partial(collectives.all_gather, axis=axis, dim=0)
    return TensorGroup(axis.rank, axis.size, all_reduce, all_gather)


def _identity(x: Tensor) -> Tensor:
    return x


def _between(before: Collective, after: Collective) -> Wrapper:
    def wrapper(forward: Forward) -> Forward:
        return lambda x, *args, **kwargs: after(forward(before(x), *args, **kwargs))

    return wrapper


def _with_local_context(axis: Axis, around: Wrapper | None) -> Wrapper:
    """Give an MoE layer the context of this rank's tokens only, inside `around`."""

    def wrapper(forward: Forward) -> Forward:
        def on_local_tokens(x: Tensor, context: PassContext) -> Tensor:
            length = x.shape[_TOKEN_DIM]
            start = axis.rank * length
            return forward(x, context.for_tokens(slice(start, start + length)))

        return on_local_tokens if around is None else around(on_local_tokens)

    return wrapper


def tensor_wrappers(model: nn.Module, selection: TensorSelection, axis: Axis) -> dict[str, Wrapper]:
    """Return the wrapper of each module that needs collectives, by name."""
    if axis.size == 1:
        return {}
    all_gather, reduce_scatter, local_chunk = (
        partial(collective, axis=axis, dim=_TOKEN_DIM)
        for collective in (
            collectives.all_gather,
            collectives.reduce_scatter,
            collectives.local_chunk,
        )
    )
    all_reduce = partial(collectives.all_reduce, axis=axis)
    modules = dict(model.named_modules())
    replicated_norms = set(residual_norms(modules)) - set(selection.sequence)
    has_token_shard = {"": bool(selection.sequence)}  # inside each module
    wrappers: dict[str, Wrapper] = {}
    for name, module in list(modules.items())[1:]:
        style, sharded = style_of(module).tensor, name in selection.sharded
        given_shard = has_token_shard[name] = has_token_shard[parent_of(name)]
        # Megatron's f and g: into a module that needs every token, and out of its partial sums.
        enter, leave = (all_gather, reduce_scatter) if given_shard else (_identity, all_reduce)
        if style == "embedding":
            wrappers[name] = _between(_identity, leave)
        elif style == "head":
            wrappers[name] = _between(enter, _identity)
        elif sharded:
            wrappers[name], has_token_shard[name] = _between(enter, leave), False
        elif style == "mixer" or name in replicated_norms:
            has_token_shard[name] = False
            if given_shard:
                wrappers[name] = _between(all_gather, local_chunk)
        elif style in ("moe", "mlp"):
            has_token_shard[name] = True
            around = None if given_shard else _between(local_chunk, all_gather)
            if style == "moe":
                wrappers[name] = _with_local_context(axis, around)
            elif around is not None:
                wrappers[name] = around
    return wrappers
