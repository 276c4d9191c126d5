"""Freezes a model, stores its matrices in fewer bits, and adds LoRA adapters (Hu et al., 2021).

An adapted layer computes with W + (alpha / rank) B A. B starts at zero, so the model starts as its
base. Both steps act on the meta model, before a layout places its parameters.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from meshmoe.models.kernels.matmul import FrozenMatmul, Matmul
from meshmoe.models.kernels.nf4 import Nf4Layout
from meshmoe.models.layers.linear import TENSOR_PARALLEL_AXES, Linear
from meshmoe.models.layers.module import Module
from meshmoe.models.moe.layer import Experts
from meshmoe.models.vision.encoder import is_vision

_WEIGHT, _W_IN, _W_OUT = "weight", "w_in", "w_out"
# For each matrix that can be adapted: the attribute of its `Matmul`, and the names of its A and B.
_MATRICES = {
    _WEIGHT: ("matmul", "lora_a", "lora_b"),
    _W_IN: ("matmul", "lora_in_a", "lora_in_b"),
    _W_OUT: ("out_matmul", "lora_out_a", "lora_out_b"),
}
_ADAPTER_NAMES = {name for _, *names in _MATRICES.values() for name in names}


class AdapterNames(NamedTuple):
    """The parameter names of one matrix's adapter."""

    a: str  # [rank, in], or [E, rank, in]
    b: str  # [out, rank], or the stack's shape with the rank in place of `in`


def is_adapter(name: str) -> bool:
    """Return whether this is the name of an adapter's parameter."""
    return name.rpartition(".")[2] in _ADAPTER_NAMES


def adapter_of(name: str) -> AdapterNames | None:
    """Return the names that the adapter of the parameter `name` would have."""
    module, _, attribute = name.rpartition(".")
    if attribute not in _MATRICES:
        return None
    return AdapterNames(*(f"{module}.{one}" for one in _MATRICES[attribute][1:]))


def matrices_of(module: nn.Module) -> tuple[str, ...]:
    """Return the module's matrices for LoRA, NF4 and FP8. A gate's single row is not one."""
    if isinstance(module, Experts):
        return _W_IN, _W_OUT
    if isinstance(module, Linear) and "choice" not in module.declared_specs[_WEIGHT].axes:
        return (_WEIGHT,)
    return ()


def adaptable_modules(model: nn.Module) -> list[str]:
    """List the linear layers and the stacks of experts that LoRA may adapt."""
    modules = model.named_modules()
    return [name for name, one in modules if matrices_of(one) and getattr(one, "adaptable", True)]


def nf4_layouts(model: nn.Module) -> dict[str, Nf4Layout]:
    """Return how NF4 would pack each matrix of a model that is not packed yet, by name.

    A vision encoder is small, and is left as it is.
    """
    layouts = {}
    for prefix, module in model.named_modules():
        for name in () if is_vision(prefix) else matrices_of(module):
            assert isinstance(module, Module)
            transposed = module.declared_specs[name].axes[-1] in TENSOR_PARALLEL_AXES
            size = module.get_parameter(name).shape[-2 if transposed else -1]
            layouts[f"{prefix}.{name}"] = Nf4Layout(size, transposed)
    return layouts


def _kaiming_uniform(fan_in: int, uniform: Tensor) -> Tensor:
    return (2 * uniform - 1) / fan_in**0.5


def add_adapter(module: nn.Module, rank: int, alpha: float) -> None:
    """Give one of the `adaptable_modules` its A and B. A starts as in PEFT."""
    assert isinstance(module, Linear | Experts)
    module.lora_scale = alpha / rank
    for name in matrices_of(module):
        shape, (_, a, b) = module.get_parameter(name).shape, _MATRICES[name]
        *outputs, (axis, fan_in) = zip(module.declared_specs[name].axes, shape, strict=True)
        stack = dict(outputs[:1]) if isinstance(module, Experts) else {}
        with torch.device("meta"):
            draw = partial(_kaiming_uniform, fan_in)
            module.declare(a, stack | {"rank": rank, axis: fan_in}, draw=draw)
            module.declare(b, dict(outputs) | {"rank": rank}, constant=0.0)


def freeze_base(
    model: nn.Module, dtype: torch.dtype, compute_dtype: torch.dtype, *, nf4: bool = False
) -> None:
    """Freeze all but the adapters, and store the matrices in `dtype`, with no fp32 master.

    With `nf4`, those of linear layers and experts are packed. Routers and vectors stay in fp32.
    """
    layouts = nf4_layouts(model) if nf4 else {}
    matmuls: dict[Matmul, Matmul] = {}  # equal ones are one object, so fused projections stay fused
    for name, weight in list(model.named_parameters()):
        if is_adapter(name):
            continue
        weight.requires_grad_(False)
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        spec = module.declared_specs.get(attribute) if isinstance(module, Module) else None
        if spec is None or not spec.is_matrix or "choice" in spec.axes:
            continue
        stored = torch.empty_like(weight, dtype=dtype)
        if layout := layouts.get(name):
            assert isinstance(module, Module)
            stored = weight.new_empty(layout.packed_shape(weight.shape), dtype=torch.uint8)
            module.declared_specs[attribute] = replace(spec, nf4=layout)
        module.register_parameter(attribute, nn.Parameter(stored, requires_grad=False))
        if attribute in matrices_of(module) and stored.dtype != compute_dtype:
            matmul = FrozenMatmul(nf4=layout)
            setattr(module, _MATRICES[attribute][0], matmuls.setdefault(matmul, matmul))
