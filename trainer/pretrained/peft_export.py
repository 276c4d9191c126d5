"""Exports a checkpoint's LoRA adapters alone, in the form that PEFT and vLLM read.

Where a family fuses projections that we adapt one by one, its adapter has all of their ranks: their
A's are concatenated, and their B's lie in separate columns.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.adapters import adapter_of
from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.families.adapter_names import PREFIX, A, AdaptedMatrix, B, adapted_matrices
from meshmoe.models.families.base import Family
from meshmoe.models.families.registry import family_of, settings_changed_since
from meshmoe.trainer.checkpoint.format import MODEL, SOURCE
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.storage import load_tensor
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, atomic_folder, safetensors_header
from meshmoe.trainer.config.fine_tuning import LoraConfig
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.pretrained.base import pin_base, saved_base
from meshmoe.trainer.pretrained.export import ExportSummary
from meshmoe.trainer.pretrained.huggingface import PROCESSOR_RECORD
from meshmoe.trainer.pretrained.image_processor import write_processor
from meshmoe.trainer.pretrained.peft_source import CONFIG, WEIGHTS
from meshmoe.trainer.pretrained.pinned import hash_here
from meshmoe.trainer.pretrained.saved import (
    json_asset,
    lora_config,
    model_config,
    saved_tokenizer_files,
)
from meshmoe.trainer.stores import Location

_CACHED_TENSORS = 16  # enough for one layer's


def export_adapter(
    checkpoint: Checkpoint, out: Location, dtype: str | None, moved_to: str | None = None
) -> ExportSummary:
    """Write the checkpoint's adapters to the new folder `out`, by default in fp32.

    The adapter names its base, which may have `moved_to` another path.
    """
    base_name, source = _base_of(checkpoint, moved_to)
    model, lora, family = (
        model_config(checkpoint),
        lora_config(checkpoint),
        family_of(source["config"]),
    )
    if changed := settings_changed_since(source["config"], model):
        raise UserError(
            f"--adapter: the run changed {listed(changed)} of {base_name}, which an adapter cannot "
            "carry. Export the merged model."
        )
    saved = checkpoint.shapes()
    shapes = {
        name: tuple(weight.shape)
        for name, weight in meta_model(model.without_mtp()).named_parameters()
        if (names := adapter_of(name)) and names.a in saved
    }
    root = family.names.root_in_transformers(wrapped=family.is_wrapped(source["config"]))
    stored = [f"{root}.{family.names.embedding}.weight"]
    matrices = adapted_matrices(shapes, family, model, stored, stacked=family.stacks_adapters)

    dtype = dtype or "float32"
    planned = {}
    for matrix in matrices:
        (outputs, inputs), rank = matrix.shape, _rank(matrix, lora) * matrix.stack_size
        planned[PREFIX + matrix.module + A] = rank, inputs
        planned[PREFIX + matrix.module + B] = outputs, rank
    config = _peft_config(matrices, lora, family) | {"base_model_name_or_path": base_name}
    config["revision"] = source["revision"]
    files = saved_tokenizer_files(checkpoint) | {CONFIG: json.dumps(config, indent=2).encode()}
    if model.vision:
        files |= write_processor(model.vision, source.get(PROCESSOR_RECORD, {}))
    load = functools.lru_cache(_CACHED_TENSORS)(lambda name: load_tensor(checkpoint, MODEL + name))
    with atomic_folder(out) as folder:
        header = safetensors_header(planned, {}, dict.fromkeys(planned, dtype))
        file = ChecksummedFile(folder / WEIGHTS, header)
        for matrix in matrices:
            for tensor in _pair(matrix, lora, load):
                values = tensor.to(getattr(torch, dtype)).contiguous()
                file.append(values.view(-1).view(torch.uint8).numpy().data)
        size = file.finish().bytes
        for name in sorted(files, key=lambda name: name == CONFIG):  # last, as in a full export
            ChecksummedFile(folder / name, files[name]).finish()
    notes = list(_notes(family, model, lora, matrices))
    if family.is_wrapped(source["config"]):
        notes.append("Its base is multimodal: load that with AutoModelForImageTextToText.")
    return ExportSummary(f"a PEFT adapter for {base_name}", dtype, 1, size, notes)


def _base_of(checkpoint: Checkpoint, moved_to: str | None) -> tuple[str, dict[str, Any]]:
    """Return the name and the record of the Hugging Face model that the adapters belong to."""
    if not checkpoint.has_adapters:
        raise UserError(f"--adapter: {checkpoint.folder} was not trained with LoRA.")
    record, source = saved_base(checkpoint, moved_to), json_asset(checkpoint, SOURCE)
    if record.upcycled or record.source is None or "config.json" not in record.source.files:
        raise UserError(
            "--adapter needs a base that PEFT can load, and this one is "
            f"{'upcycled' if record.upcycled else 'not a Hugging Face model'}. Export the merged "
            "model, or export the base first and adapt that."
        )
    if moved_to is not None:
        pin_base(record, hash_here, "--source")
    return record.source.path, source


def _adapters_in(matrix: AdaptedMatrix) -> list[str]:
    return list(dict.fromkeys(name for name, _ in matrix.parts))


def _rank(matrix: AdaptedMatrix, lora: LoraConfig) -> int:
    return lora.rank * len(_adapters_in(matrix))


def _pair(
    matrix: AdaptedMatrix, lora: LoraConfig, load: Callable[[str], Tensor]
) -> tuple[Tensor, Tensor]:
    """Assemble PEFT's A and B for one matrix or stack."""
    (outputs, inputs), rank, ours = matrix.shape, _rank(matrix, lora), _adapters_in(matrix)
    a, b = (
        torch.zeros(matrix.stack_size, rank, inputs),
        torch.zeros(outputs, rank, matrix.stack_size),
    )
    for name, location in matrix.parts:
        names, first = adapter_of(name), ours.index(name) * lora.rank
        assert names is not None
        ranks, (expert,) = slice(first, first + lora.rank), location.their_index or (0,)
        a[expert, ranks] = load(names.a)[location.our_index[:1]]
        b[list(location.their_rows), ranks, expert] = load(names.b)[location.our_index]
    return a.flatten(0, 1), b.flatten(1)


def _peft_config(matrices: list[AdaptedMatrix], lora: LoraConfig, family: Family) -> dict[str, Any]:
    # transformers stacks the experts, so PEFT takes their projections' names without a number.
    experts = r"\w+\.experts\.\d+\.", f"{family.names.loaded_moe_module}.experts."
    modules = [re.sub(*experts, matrix.module) for matrix in matrices if not matrix.parameter]
    fused = {re.escape(m.module): len(_adapters_in(m)) for m in matrices if _adapters_in(m)[1:]}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": list(dict.fromkeys(modules)),
        "target_parameters": [matrix.parameter for matrix in matrices if matrix.parameter] or None,
        "rank_pattern": {name: count * lora.rank for name, count in fused.items()},
        "alpha_pattern": {name: count * lora.alpha for name, count in fused.items()},
    }


def _notes(
    family: Family, model: ModelConfig, lora: LoraConfig, matrices: list[AdaptedMatrix]
) -> Iterator[str]:
    if lora.base_dtype == "nf4":
        yield "It was trained on the NF4 base. Only the merged export has exactly its logits."
    if model.mtp.num_layers:
        yield "The MTP layers' adapters are left out: transformers has no such layers."
    if any(matrix.parameter for matrix in matrices) and not family.vllm_stacks_adapters:
        yield "vLLM needs --enable-mixed-moe-lora-format for this family, and is_3d_lora_weight."
    if (rank := max(_rank(matrix, lora) for matrix in matrices)) > lora.rank:
        yield f"Its fused projections have a rank of up to {rank}: give vLLM that --max-lora-rank."
