"""Checks that a user's model and router keep the rules that the trainer relies on.

`require_protocol` reads the meta model. `find_token_mixing` runs the user's code on the CPU, to
see whether it gives the same result on shards of a sequence as on the full one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshmoe.models.build import parts_on_cpu
from meshmoe.models.config import ModelConfig, Span
from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.embedding import Embedding
from meshmoe.models.layers.head import Head
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import runs_only, style_of, wrap
from meshmoe.models.layers.parameters import parameter_specs, saved_buffers
from meshmoe.models.moe.layer import Experts
from meshmoe.models.moe.router import Router
from meshmoe.models.targets import TargetError

_SEQUENCES = 2
# Uneven shards, so that no window or stride of a user's can line up with all of their edges.
_SHARD_LENGTHS = 5, 8, 1, 11, 7
_TOLERANCE = 1e-4  # of a token's output norm. Rounding in fp32 stays far below it.
_MAX_TIES = 2  # tokens that rounding may route differently. Mixing shows at every shard's edge.


def custom_class_name(config: ModelConfig) -> str | None:
    """Return the `_target_` to name in an error."""
    return config._target_ or config.moe.router._target_


def require_protocol(model: Decoder) -> None:
    """Raise a `TargetError` for the first rule that the meta model breaks."""
    for fault in _faults(model):
        raise TargetError(f"In {custom_class_name(model.config)}, {fault}.")


def _faults(model: Decoder) -> Iterator[str]:
    parameters = dict(model.named_parameters())
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in parameters:
            yield f"{name} is another name for a parameter. Give each module its own"
    for name, weight in parameters.items():
        if not weight.ndim:
            yield f"{name} has no dimension. Give it the shape [1]"
    for name, tensor in (parameters | saved_buffers(model)).items():
        if tensor.dtype != torch.float32:
            yield f"{name} is {tensor.dtype}, and what is saved must be torch.float32"
    for router in model.routers().values():
        if type(router).update is not Router.update and not list(router.buffers()):
            yield "`update` has no buffer to change. Keep its state with register_buffer"
    for prefix, module in model.named_modules():
        if type(module).__module__.startswith(("meshmoe.", "torch.")):
            continue
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                yield (
                    f"{prefix}.{name} is a plain tensor, which is not moved or saved. "
                    "Use register_buffer"
                )
    if (routed := list(model.routers())) != model.config.moe_layers:
        yield (
            f"the layers with a router are {routed}, and model.moe makes them "
            f"{model.config.moe_layers}. Use model.moe.dense_layers, or num_experts=0"
        )


@torch.no_grad()
def find_token_mixing(config: ModelConfig, inside: Sequence[str] | None = None) -> str | None:
    """Describe a module that does not treat each token on its own, or return None if all do.

    `inside` names the modules that get a shard of the sequence. None means the entire model.
    Modules that state that they mix tokens are left out.
    """
    span = Span(range(config.num_layers), first=True, last=True)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for part in parts_on_cpu(config, span, seed=0):
            _make_cheap_and_generic(part)
            modules = dict(part.named_modules())
            for name in [""] if inside is None else [name for name in inside if name in modules]:
                if fault := _compare_with_shards(part, name):
                    return fault
    return None


def _make_cheap_and_generic(part: Decoder) -> None:
    """Put token-wise stand-ins in place of our large layers, and randomise the other weights.

    A user's weights cannot stay as they start: a gate that starts at zero would hide the mixing.
    """
    hidden = part.config.hidden_size
    stand_ins: dict[nn.Module, Any] = {}
    for module in part.modules():
        if style_of(module).tensor == "mixer":
            stand_ins[module] = lambda x, *_, **__: x.sin()
        elif runs_only(module, Linear.forward):
            stand_ins[module] = partial(_resize, len(module.get_parameter("weight")))
        elif isinstance(module, Experts):
            stand_ins[module] = _experts_stand_in
        elif isinstance(module, Embedding):
            stand_ins[module] = lambda tokens: (tokens[..., None] * torch.arange(hidden)).sin()
        elif isinstance(module, Head):
            stand_ins[module] = lambda x, *_, **__: x
    unused = {weight for module in stand_ins for weight in module.parameters()}
    specs = parameter_specs(part)
    for name, weight in part.named_parameters():
        if weight in unused:  # a user's code may still read it, so it must be finite
            weight.data = torch.full((), 0.01).expand(weight.shape)
        elif specs[name].declared:
            weight.normal_(specs[name].constant or 0, weight.shape[-1] ** -0.5)
        else:
            fan_in = weight[0].numel()
            weight.add_(torch.rand_like(weight), alpha=0.5 / fan_in**0.5)
    for module, stand_in in stand_ins.items():
        wrap(module, lambda _, stand_in=stand_in: stand_in)  # type: ignore[misc]


def _resize(size: int, x: Tensor) -> Tensor:
    return x[..., torch.arange(size) % x.shape[-1]]


def _experts_stand_in(tokens: Tensor, expert_ids: Tensor, weights: Tensor, shared: Any) -> Tensor:
    out = tokens * (weights * (1 + expert_ids.sin())).sum(-1, keepdim=True)
    return out if shared is None else out + shared(tokens)


def _compare_with_shards(part: Decoder, name: str) -> str | None:
    """Run module `name` on a full sequence and on its shards, and describe the first difference."""
    module, length = part.get_submodule(name), sum(_SHARD_LENGTHS)
    x = torch.randn(_SEQUENCES, length, part.config.hidden_size)
    if module is part and part.span.first:
        x = torch.randint(part.config.vocab_size or 1, (_SEQUENCES, length))
    positions = torch.arange(length)[None]
    try:
        full = _outputs(part, module, x, positions)
        shards = zip(x.split(_SHARD_LENGTHS, 1), positions.split(_SHARD_LENGTHS, 1), strict=True)
        sharded = [_outputs(part, module, *shard) for shard in shards]
    except Exception as error:
        where = name or next(iter(part.layer_names()), "the model")
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return f"{where} fails on a short shard of a sequence on the CPU ({cause})"
    # An inner module may differ harmlessly, so only the outermost output decides.
    differing = [inner for inner, out in full.items() if _differs(inner, out, sharded)]
    if name not in differing:
        return None
    return f"{differing[0] or 'the forward method'} gives other outputs on a shard of a sequence"


def _outputs(part: Decoder, module: nn.Module, x: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """Run `module`, and return each [B, S, ...] output within it, in the order of completion."""
    outputs: dict[str, Tensor] = {}

    def record(name: str, _module: nn.Module, _args: Any, out: Any) -> None:
        if isinstance(out, tuple) and out:  # a router's ids and weights
            out = out[0]
        if isinstance(out, Tensor) and out.shape[:2] == x.shape[:2]:
            outputs[name] = out.reshape(*x.shape[:2], -1).float().clone()

    token_mask = torch.ones(x.shape[:2], dtype=torch.bool)
    context = PassContext(
        positions, token_mask, torch.arange(len(x)), seq_length=sum(_SHARD_LENGTHS)
    )
    hooks = [
        inner.register_forward_hook(partial(record, name)) for name, inner in part.named_modules()
    ]
    try:
        if module is part:
            module(x.clone(), context, None)
        elif style_of(module).tensor == "mlp":
            module(x.clone())
        else:
            module(x.clone(), context)
    finally:
        for hook in hooks:
            hook.remove()
    return outputs


def _differs(name: str, full: Tensor, sharded: list[dict[str, Tensor]]) -> bool:
    if any(name not in shard or shard[name].shape[2] != full.shape[2] for shard in sharded):
        return False  # its second dimension only happened to equal S
    error = (torch.cat([shard[name] for shard in sharded], 1) - full).norm(dim=-1)
    return int((error > _TOLERANCE * full.norm(dim=-1)).sum()) > _MAX_TIES
