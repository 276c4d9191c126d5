"""Builds the model that a config names, ours or a user's."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from meshmoe.models.config import KernelsConfig, ModelConfig, Span
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.counter_rng import key_for
from meshmoe.models.layers.parameters import initialise, parameter_specs, saved_buffers
from meshmoe.models.moe.router import Router
from meshmoe.models.targets import TargetError, instantiate


def skeleton(config: ModelConfig, span: Span | None = None) -> Decoder:
    """On the meta device: every name and shape, and no memory."""
    with torch.device("meta"):
        return instantiate("model", config, Decoder, config, span)


def use_kernels(model: nn.Module, kernels: KernelsConfig) -> None:
    """Hand the choice of kernels to every module that takes one. An `auto` left in it is torch."""
    for module in model.modules():
        if isinstance(getattr(module, "kernels", None), KernelsConfig):
            module.kernels = kernels  # type: ignore[assignment]


def constructed(config: ModelConfig, span: Span, seed: int) -> Iterator[tuple[str, Tensor]]:
    """A user's own parameters and buffers, whole, as their constructors leave them.

    Each layer is built alone under a seed of its own, so every layout gets the same values. Our
    parameters are never written to there, and so take no memory.
    """
    parts = [Span(range(n, n + 1), first=False, last=False) for n in span.layers]
    ends = Span(range(0), first=True, last=True)
    for part in [*parts, ends] if config.has_own_code else []:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(key_for(seed, f"layers {part.layers}") % 2**32)
            model = instantiate("model", config, Decoder, config, part)
        specs = parameter_specs(model)
        own = {name: w for name, w in model.named_parameters() if not specs[name].declared}
        for name, tensor in (own | dict(model.named_buffers())).items():
            if name.startswith("layers.") != (part is ends):
                yield name, tensor.detach()


@torch.no_grad()
def whole_model(config: ModelConfig, device: torch.device, seed: int | None) -> Decoder:
    """With no seed, our parameters are left for the caller to fill."""
    model = skeleton(config).to_empty(device=device)
    tensors = dict(model.named_parameters()) | {n: b.zero_() for n, b in model.named_buffers()}
    if seed is not None:
        initialise(model, seed=seed, std=config.init_std)
    for name, value in constructed(config, model.span, seed or 0):
        tensors[name].copy_(value)
    return model


def require_protocol(model: Decoder) -> None:
    """What the trainer takes for granted, and a user's classes may not give."""
    config, named = model.config, dict(model.named_parameters())
    faults = [
        f"{name} is another name for a parameter. Give each module its own"
        for name, _ in model.named_parameters(remove_duplicate=False)
        if name not in named
    ]
    faults += [
        f"{name} has no dimension. Give it the shape [1]" for name, w in named.items() if not w.ndim
    ]
    faults += [
        f"{name} is {tensor.dtype}, and what is saved must be torch.float32"
        for name, tensor in (named | saved_buffers(model)).items()
        if tensor.dtype != torch.float32
    ]
    faults += [
        "`update` has no buffer to change. Keep its state with register_buffer"
        for router in model.routers().values()
        if type(router).update is not Router.update and not list(router.buffers())
    ]
    faults += [
        f"{prefix}.{name} is a plain tensor, which is not moved or saved. Use register_buffer"
        for prefix, module in model.named_modules()
        if not type(module).__module__.startswith(("meshmoe.", "torch."))
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    ]
    if (routed := list(model.routers())) != config.moe_layers:
        faults.append(
            f"the layers with a router are {routed}, and model.moe makes them {config.moe_layers}. "
            "Use model.moe.dense_layers, or num_experts=0"
        )
    if faults:
        raise TargetError(f"In {config._target_ or config.moe.router._target_}, {faults[0]}.")
