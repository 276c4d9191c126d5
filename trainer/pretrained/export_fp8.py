"""Turns a planned export into block-scaled FP8, as DeepSeek-V3's and Qwen's checkpoints have it.

A matrix `NAME` is stored in e4m3, beside `NAME_scale_inv` with an fp32 multiplier for each block
of 128 x 128. The scales are those of `model.fp8.recipe=blockwise`.
"""

from dataclasses import replace
from typing import Any

import torch

from meshmoe.models.adapters import matrices_of
from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.fp8 import fp8_candidates
from meshmoe.models.kernels.fp8.cast import E4M3
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.export_tensors import OutputTensors

# One value a head decides how a recurrence forgets. Qwen's checkpoints keep these in bf16 too.
_GATES = ".dt_proj.weight", ".beta_proj.weight"


def in_fp8(tensors: OutputTensors, model: ModelConfig) -> tuple[OutputTensors, dict[str, Any]]:
    """Return the tensors with the layers' matrices in FP8, and config.json's key that says so."""
    meta = meta_model(model)
    modules = {name: meta.get_submodule(name) for name in fp8_candidates(meta)}
    ours = {f"{name}.{one}" for name, module in modules.items() for one in matrices_of(module)}
    ours = {name for name in ours if name.startswith("layers.") and not name.endswith(_GATES)}
    converted, unconverted = OutputTensors(), {"lm_head"}
    for name, tensor in tensors.items():
        if ours.isdisjoint(part for part, _ in tensor.parts):
            converted[name] = tensor
            if len(tensor.shape) > 1 and name.endswith(".weight"):
                unconverted.add(name.removesuffix(".weight"))
            continue
        if len(tensor.shape) > 2:
            raise UserError(
                f"--dtype fp8 needs a tensor for each expert, and this family stacks them, in "
                f"{name}. transformers would drop their scales. Use --dtype bf16."
            )
        converted[name] = codes = replace(tensor, dtype=E4M3)
        grid = tuple(-(-size // FP8_BLOCK) for size in tensor.shape)
        converted[f"{name}_scale_inv"] = replace(
            tensor, shape=grid, dtype=torch.float32, scales_of=codes
        )
    scheme = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        "modules_to_not_convert": sorted(unconverted),
    }
    return converted, {"quantization_config": scheme}
