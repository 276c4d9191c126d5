"""Maps our LoRA adapters to PEFT's, which belong to the matrices of a Hugging Face model.

A linear layer has `MODULE.lora_A.weight` [rank, in] and `MODULE.lora_B.weight` [out, rank].
Experts have one of two forms. Each expert's projections may have an adapter each, like linear
layers. Or a stack of them has one, with A [E x rank, in] and B [out, rank x E]: in A the expert is
the outer index, and in B the rank is.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family
from meshmoe.models.families.tensor_names import HFTensor, Shape

PREFIX, A, B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


class AdaptedMatrix(NamedTuple):
    """A matrix of theirs, or a stack of them, and where it holds matrices of ours."""

    module: str  # the name under which PEFT stores its adapter
    parameter: str | None  # a stack's own name, for `target_parameters`
    parts: list[tuple[str, HFTensor]]  # our weight's name, and its place

    @property
    def shape(self) -> Shape:
        """The shape [out, in] of one matrix."""
        return self.parts[0][1].matrix_shape

    @property
    def stack_size(self) -> int:
        return self.parts[0][1].shape[0] if self.parameter else 1


def adapted_matrices(
    shapes: Mapping[str, Shape],
    family: Family,
    model: ModelConfig,
    stored: Collection[str],
    *,
    stacked: bool,
) -> list[AdaptedMatrix]:
    """Group our weights by the matrices of theirs that hold them.

    `shapes` has our adapted weights. `stored` lists tensors whose spelling to follow. `stacked`
    chooses the experts' form.
    """
    found: dict[str, AdaptedMatrix] = {}
    for name, shape in shapes.items():
        stack = None
        if stacked and len(shape) > 2:
            layer = family.names.layer(int(name.split(".")[1]), model.num_layers, stored)
            stack = family.names.stack_in_transformers(layer, is_w_in=len(shape) == 4)
        for location in family.locate(name, shape, model, [*stored, stack] if stack else stored):
            module = location.name.removesuffix(".weight")
            if stack:  # PEFT wraps the experts' module twice, for w_in and then for w_out
                module = stack.rpartition(".")[0] + (".base_layer" if len(shape) == 4 else "")
            found.setdefault(module, AdaptedMatrix(module, stack, [])).parts.append(
                (name, location)
            )
    return list(found.values())
