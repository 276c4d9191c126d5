"""Checks that a user's model and router keep the rules that the trainer relies on.

`require_protocol` reads the meta model. `find_token_mixing` runs the user's code on the CPU, to
see whether it gives the same result on shards of a sequence as on the full one.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshmoe.models.attention.base import Attention
from meshmoe.models.attention.kernels import repeat_kv
from meshmoe.models.build import custom_tensors, meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.embedding import Embedding
from meshmoe.models.layers.head import Head
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import Forward, runs_only, style_of, wrap
from meshmoe.models.layers.parameters import saved_buffers
from meshmoe.models.moe.layer import Experts
from meshmoe.models.moe.router import Router
from meshmoe.models.targets import TargetError

_SEQUENCES = 2
_MIN_LENGTH, _MAX_ELEMENTS = 64, 1 << 18  # of a sequence, which keeps a large model's test quick
# Uneven shards, so that no window or stride of a user's can line up with all of their edges.
_SHARD_EDGES = 0.15, 0.41, 0.47, 0.79
_TOLERANCE = 1e-4  # of a token's output norm. Rounding in fp32 stays far below it.
_MAX_TIES = 3  # tokens that rounding may route differently. Mixing shows at every shard's edge.
_MAX_DENSE_WEIGHT = 1 << 20  # elements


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
    if model.config.mtp.num_layers and type(model).forward is not Decoder.forward:
        yield "`forward` replaces the one that runs model.mtp's layers. Set model.mtp.num_layers=0"
    if model.config.vision and type(model).forward is not Decoder.forward:
        yield "`forward` replaces the one that reads images. Set model.vision.num_layers=0"
    if (routed := list(model.routers())) != model.config.moe_layers:
        yield (
            f"the layers with a router are {routed}, and model.moe makes them "
            f"{model.config.moe_layers}. Use model.moe.dense_layers, or num_experts=0"
        )


@torch.no_grad()
def find_token_mixing(
    config: ModelConfig, seq_length: int, inside: Sequence[str], *, context_parallel: bool
) -> str | None:
    """Describe a module that does not treat each token on its own, or return None if all do.

    `inside` names the modules that get a shard of the sequence, and "" is the entire model. Token
    mixers are left out, except that context parallelism shards all of attention but its core.
    """
    length = min(seq_length, max(_MIN_LENGTH, _MAX_ELEMENTS // config.hidden_size))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = meta_model(config.without_vision())
        stand_ins = _stand_ins(model, context_parallel)
        _fill_with_generic_values(model, stand_ins)
        for module, stand_in in stand_ins.items():
            wrap(module, lambda _, stand_in=stand_in: stand_in)  # type: ignore[misc]
        for name in inside:
            if fault := _compare_with_shards(model, name, length):
                return fault
    return None


def _stand_ins(model: Decoder, context_parallel: bool) -> dict[nn.Module, Forward]:
    """Choose cheap, token-wise functions to run in place of mixers and of our large layers."""
    hidden = model.config.hidden_size
    stand_ins: dict[nn.Module, Forward] = {}
    for module in model.modules():
        if context_parallel and isinstance(module, Attention):
            module.core = _core_stand_in
        elif style_of(module).tensor == "mixer":
            stand_ins[module] = lambda x, *_, **__: x.sin()
        elif runs_only(module, Linear.forward):
            stand_ins[module] = partial(_resize, len(module.get_parameter("weight")))
        elif isinstance(module, Experts):
            stand_ins[module] = lambda x, _ids, _weights, shared: shared(x) if shared else x.sin()
        elif isinstance(module, Embedding):
            stand_ins[module] = lambda tokens: (tokens[..., None] * torch.arange(hidden)).sin()
        elif isinstance(module, Head):
            stand_ins[module] = lambda x, *_, **__: x
    return stand_ins


def _resize(size: int, x: Tensor) -> Tensor:
    return x[..., torch.arange(size) % x.shape[-1]]


def _core_stand_in(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    k, v = repeat_kv(q, k, v)
    return v + (q * k).mean(-1, keepdim=True).sin()


def _fill_with_generic_values(model: Decoder, stand_ins: Collection[nn.Module]) -> None:
    """Give the meta model random weights, in little memory.

    A user's weights cannot stay as they start: a gate that starts at zero would hide the mixing.
    """

    def assign(name: str, value: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
        setattr(module, attribute, nn.Parameter(value) if is_parameter else value)

    unused = {weight for module in stand_ins for weight in module.parameters()}
    for name, weight in list(model.named_parameters()):
        if weight in unused or weight.numel() > _MAX_DENSE_WEIGHT:
            # Its rows are overlapping views of one vector. A user's code may read an unused one.
            values = torch.randn(sum(weight.shape)) / math.prod(weight.shape[1:]) ** 0.5
            assign(name, values.as_strided(weight.shape, [1] * weight.ndim))
        elif weight.ndim == 1:
            assign(name, torch.rand(weight.shape) / 2 + 0.5)
        else:
            assign(name, torch.randn(weight.shape) / math.prod(weight.shape[1:]) ** 0.5)
    buffers = dict(model.named_buffers())
    for name, value in custom_tensors(model.config, model.span, seed=0):
        if name in buffers:
            assign(name, value)


def _compare_with_shards(model: Decoder, name: str, length: int) -> str | None:
    """Run module `name` on a full sequence and on its shards, and describe the first difference."""
    module = model.get_submodule(name)
    if module is model:
        x = torch.randint(model.config.vocab_size or 1, (_SEQUENCES, length))
    else:
        x = torch.randn(_SEQUENCES, length, model.config.hidden_size)
    edges = sorted({0, length, *(int(edge * length) for edge in _SHARD_EDGES)})
    running: list[str] = []
    try:
        full = _outputs(model, module, x, slice(0, length), running)
        shards = itertools.starmap(slice, itertools.pairwise(edges))
        sharded = [_outputs(model, module, x, shard, running) for shard in shards]
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        where = running[-1] if running else name
        return f"{where or 'forward'} fails on a shard of a sequence on the CPU ({cause})"
    # An inner module may differ harmlessly. Only what leaves `module`, or a router, decides.
    differing = [inner for inner, out in full.items() if _differs(inner, out, sharded)]
    routers = {inner for inner, one in model.named_modules() if isinstance(one, Router)}
    if name not in differing and routers.isdisjoint(differing):
        return None
    return f"{differing[0] or 'forward'} gives other outputs on a shard of a sequence"


def _outputs(
    model: Decoder, module: nn.Module, inputs: Tensor, shard: slice, running: list[str]
) -> dict[str, Tensor]:
    """Run `module` on a shard, and return each [B, S, ...] output in it, in order of completion.

    `running` is the stack of the modules that have been entered, so it names one that raises.
    """
    x, outputs = inputs[:, shard].clone(), {}

    def record(name: str, inner: nn.Module, args: Any, out: Any) -> None:
        if isinstance(inner, Router):
            out = _routing_summary(inner, args[0], *out)
        if isinstance(out, Tensor) and out.shape[:2] == x.shape[:2]:
            outputs[name] = out.reshape(*x.shape[:2], -1).float().clone()
        running.pop()

    context = PassContext(
        positions=torch.arange(shard.start, shard.stop)[None],
        token_mask=torch.ones(x.shape[:2], dtype=torch.bool),
        samples=torch.arange(len(x)),
        seq_length=inputs.shape[1],
    )
    with contextlib.ExitStack() as hooks:
        for name, inner in model.named_modules():
            enter = inner.register_forward_pre_hook(lambda *_, name=name: running.append(name))
            hooks.enter_context(enter)
            hooks.enter_context(inner.register_forward_hook(partial(record, name)))
        if module is model:
            module(x, context, None)
        elif style_of(module).tensor == "mlp":
            module(x)
        else:
            module(x, context)
    return outputs


def _routing_summary(router: Router, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Return a few numbers for each token, which change with its routing or its `token_loss`."""
    parts = [(weights * (2 + expert_ids.sin())).sum(-1)]
    if (loss := router.token_loss(x, router.logits(x).float())) is not None:
        parts.append(loss.float())
    return torch.stack(parts, -1)


def _differs(name: str, full: Tensor, sharded: list[dict[str, Tensor]]) -> bool:
    if any(name not in shard or shard[name].shape[2] != full.shape[2] for shard in sharded):
        return False  # its second dimension only happened to equal S
    error = (torch.cat([shard[name] for shard in sharded], 1) - full).norm(dim=-1)
    return int((error > _TOLERANCE * full.norm(dim=-1)).sum()) > _MAX_TIES
