"""Builds the model that a config names, ours or a user's."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from meshmoe.models.config import KernelsConfig, ModelConfig, Span
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.counter_rng import key_for
from meshmoe.models.kernels.matmul import Matmul
from meshmoe.models.layers.parameters import initialise, initialise_buffers, parameter_specs
from meshmoe.models.targets import instantiate

# Changes how linear layers and experts read their weights and run their GEMMs.
Converter = Callable[[Matmul], Matmul]


def meta_model(config: ModelConfig, span: Span | None = None) -> Decoder:
    """Build the model on the meta device: every name and shape, and no memory."""
    with torch.device("meta"):
        return instantiate("model", config, Decoder, config, span)


def convert(model: nn.Module, converter: Converter) -> None:
    """Apply a converter to every linear layer and every stack of experts.

    Layers that had equal `Matmul`s get one object, so fused projections stay fused.
    """
    converted: dict[Matmul, Matmul] = {}
    for module in model.modules():
        if isinstance(matmul := getattr(module, "matmul", None), Matmul):
            if matmul not in converted:
                converted[matmul] = converter(matmul)
            module.matmul = converted[matmul]  # type: ignore[assignment]


def use_kernels(model: nn.Module, kernels: KernelsConfig) -> None:
    """Hand the choice of kernels to every module that takes one. An `auto` in it means torch."""
    for module in model.modules():
        if isinstance(getattr(module, "kernels", None), KernelsConfig):
            module.kernels = kernels  # type: ignore[assignment]


def _parts_on_cpu(config: ModelConfig, span: Span, seed: int) -> Iterator[Decoder]:
    """Build each layer of `span` as a stage of its own on the CPU, and then the model's two ends.

    Each gets a seed of its own, so a user's constructor gives the same values in every layout. Our
    parameters are not written to, so they take no physical memory.
    """
    layers = [Span(range(n, n + 1), first=False, last=False) for n in config.layers_in(span)]
    for part in [*layers, Span(range(0), first=True, last=True)]:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(key_for(seed, f"layers {part.layers}") % 2**32)
            model = instantiate("model", config, Decoder, config, part)
        yield model


def custom_tensors(config: ModelConfig, span: Span, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield a user's parameters and all buffers, unsharded, as their constructors leave them."""
    if not config.has_custom_code:
        return
    for model in _parts_on_cpu(config, span, seed):
        specs = parameter_specs(model)
        custom = {name: w for name, w in model.named_parameters() if not specs[name].declared}
        for name, tensor in (custom | dict(model.named_buffers())).items():
            # Every part has the tensors that lie outside the layers. Those of the ends count.
            if name.startswith("layers.") == bool(model.span.layers):
                yield name, tensor.detach()


@torch.no_grad()
def unsharded_model(
    config: ModelConfig,
    device: torch.device,
    seed: int | None,
    dtype: torch.dtype = torch.float32,
    adapt: Callable[[Decoder], None] | None = None,
) -> Decoder:
    """Build the full model on one device. With no seed, the caller must fill our parameters.

    As in training, routers and buffers stay in fp32 whatever the `dtype`. `adapt` changes the meta
    model first.
    """
    model = meta_model(config)
    if adapt is not None:
        adapt(model)
    in_fp32 = {weight for router in model.routers().values() for weight in router.parameters()}
    for weight in set(model.parameters()) - in_fp32:
        if weight.dtype == torch.float32:
            weight.data = weight.data.to(dtype)
    model.to_empty(device=device)
    initialise_buffers(model)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    if seed is not None:
        initialise(model, seed=seed, std=config.init_std)
    for name, value in custom_tensors(config, model.span, seed or 0):
        tensors[name].copy_(value)
    return model
