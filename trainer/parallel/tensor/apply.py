"""Connects the modules of one rank of the tensor axis, whose weights are already cut.

Between layers the stream of activations is split by sequence, or without sequence parallelism is
whole on every rank. Each module gets the traffic that it needs on the way in and on the way out.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from meshmoe.models.attention.gqa import Attention, HeadNorm
from meshmoe.models.basic import Embedding, Head, Linear, RMSNorm
from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.loss import VocabularyShare
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.moe.layer import MoE
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.mesh import Axis
from meshmoe.trainer.parallel.tensor.plan import TensorSelection, stream_norms

_TOKENS = -2  # the dimension, of [B, S, H] and of [T, H] alike

Move = Callable[[Tensor], Tensor]


def _stay(x: Tensor) -> Tensor:
    return x


def _between(module: nn.Module, enter: Move, leave: Move) -> None:
    """Wraps the method, so no name changes, and FSDP and recompute enclose the traffic."""
    forward = module.forward
    module.forward = lambda x, *more: leave(forward(enter(x), *more))


def _on_own_tokens(
    axis: Axis, forward: Callable[..., Tensor], x: Tensor, context: PassContext
) -> Tensor:
    length = x.shape[_TOKENS]
    return forward(x, context.part(slice(axis.rank * length, (axis.rank + 1) * length)))


@torch.compiler.disable
def _mean_over_ranks(axis: Axis, x: Tensor) -> Tensor:
    return collectives.add_up(x, axis) / axis.size


def _look_up_own_rows(
    first: int, rows: int, forward: Callable[..., Tensor], tokens: Tensor
) -> Tensor:
    here = (tokens >= first) & (tokens < first + rows)
    return forward((tokens - first) * here) * here[..., None]


def share_vocabulary(model: Decoder, axis: Axis) -> None:
    """Tells the head which rows it has, and which of those are padding."""
    if model.head is None:
        return
    rows = len(
        model.get_parameter("embed.weight" if model.config.tie_embeddings else "head.weight")
    )
    real = min(max((model.config.vocab_size or 0) - axis.rank * rows, 0), rows)

    def over_all_ranks(own: Tensor) -> Tensor:
        return collectives.gather(own[None], axis, 0).logsumexp(0)

    if axis.size > 1 or real < rows:
        joined = over_all_ranks if axis.size > 1 else None
        model.head.share = VocabularyShare(axis.rank * rows, real, joined)


def connect_tensor_ranks(model: nn.Module, selection: TensorSelection, axis: Axis) -> None:
    gather, scatter_sum, own = (
        partial(move, axis=axis, dim=_TOKENS)
        for move in (collectives.gather, collectives.scatter_sum, collectives.own_part)
    )
    split = bool(selection.sequence)
    # For a module that needs every token, and gives each a partial sum.
    to_all: Move = gather if split else _stay
    from_parts: Move = scatter_sum if split else partial(collectives.add_up, axis=axis)
    modules = dict(model.named_modules())
    whole_norms = set(stream_norms(modules)) - set(selection.sequence)
    for name, module in modules.items():
        if isinstance(module, Embedding):
            rows = len(module.weight)
            if module.padding is not None:
                here = module.padding // rows == axis.rank
                module.padding = module.padding % rows if here else None
            module.forward = partial(_look_up_own_rows, axis.rank * rows, rows, module.forward)  # type: ignore[method-assign]
            _between(module, _stay, from_parts)
        elif isinstance(module, Head):
            _between(module, to_all, _stay)
        elif isinstance(module, FeedForward) and isinstance(
            modules.get(name.rpartition(".")[0]), MoE
        ):
            if selection.cuts(name):  # the layer around it has taken this rank's tokens
                _between(module, gather, scatter_sum)
        elif isinstance(module, Attention | FeedForward) and selection.cuts(name):
            _between(module, to_all, from_parts)
        elif isinstance(module, Linear) and name in selection.rowwise:
            module.terms = axis.size
        elif isinstance(module, HeadNorm):
            if module.specs["weight"].axes == ("heads",) and selection.cuts(
                name.rpartition(".")[0]
            ):
                module.over_all_heads = partial(_mean_over_ranks, axis)
        elif isinstance(module, MoE | FeedForward):
            if isinstance(module, MoE):
                module.forward = partial(_on_own_tokens, axis, module.forward)  # type: ignore[method-assign]
            if not split:
                _between(module, own, gather)
        elif split and (isinstance(module, Attention) or name in whole_norms):
            _between(module, gather, own)
            if isinstance(module, RMSNorm):
                module.alone = True
