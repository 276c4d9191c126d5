"""Exports a checkpoint as a Hugging Face model that transformers and inference servers load.

It first plans everything: the family, each output tensor's name and dtype, and the config. Then
it copies the tensors a few million elements at a time, so one process can export any model.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.fields import DTYPE_NAMES
from meshmoe.models.families.base import Conversion, Family
from meshmoe.models.families.registry import choose_family
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS, SOURCE
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, atomic_folder, safetensors_header
from meshmoe.trainer.data.tokenizer import Tokenizer, chat_templates, with_chat_templates
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.saved import (
    json_asset,
    model_config,
    saved_tokenizer_files,
    stop_tokens,
)
from meshmoe.trainer.pretrained.source import CheckpointSource, Shape

_CHUNK_ELEMENTS = 1 << 22


class _OutputTensor(NamedTuple):
    """A tensor of the export, and where in the checkpoint its values are."""

    shape: Shape
    dtype: torch.dtype
    our_name: str | None = None  # None: it is all zeros
    our_index: Shape = ()
    row_order: Shape = (0,)  # the permutation of each consecutive group of this many rows

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


_Tensors = dict[str, _OutputTensor]


class ExportSummary(NamedTuple):
    """What was written, for the command to report."""

    family: Family
    dtype: str
    num_files: int
    bytes: int
    notes: list[str]


def export(
    checkpoint: Checkpoint, out: Path, dtype: str | None, shard_bytes: int, *, for_vllm: bool = True
) -> ExportSummary:
    """Write the checkpoint's model to the new folder `out`, in files of up to `shard_bytes`.

    With `for_vllm`, settings that vLLM would compute wrongly are converted or refused.
    """
    model, source = model_config(checkpoint), json_asset(checkpoint, SOURCE)
    source_config = source.get("config", {})
    try:
        family = choose_family(model, source_config.get("model_type"), for_vllm=for_vllm)
    except ValueError as error:
        raise UserError(str(error)) from None
    conversion = family.convert_for_vllm(model) if for_vllm else Conversion(model, {})

    dtypes, main_dtype = _choose_dtypes(checkpoint, source, dtype)
    tensors = {
        name: _OutputTensor(shape, getattr(torch, main_dtype))
        for name, shape in family.placeholder_tensors(model).items()
    }
    tensors |= _plan_tensors(checkpoint, family, conversion, dtypes)
    shards = _plan_shards(tensors, shard_bytes)
    total_bytes = sum(tensor.bytes for tensor in tensors.values())

    files = saved_tokenizer_files(checkpoint)
    if hub.TEMPLATE in files:  # tools differ in where they look first, so leave only one place
        files = with_chat_templates(files, chat_templates(files))
    notes = [] if files else ["The run had no data.tokenizer, so the folder has none."]

    config = family.write_config(conversion.model, checkpoint.state.config["train"]["seq_length"])
    if for_vllm:
        context = family.vllm_max_context(model)
        if context is not None and config["max_position_embeddings"] > context:
            config["max_position_embeddings"] = context
            notes.append(f"It declares a context of {context}, where vLLM's YaRN positions end.")
        if setting := family.vllm_refusal(model):
            notes.append(f"vLLM does not load this family with {setting}.")
    notes += family.export_notes(model)
    token_ids, generation = _special_tokens(checkpoint, model, source_config, files)
    config |= token_ids | _aux_loss_keys(source_config, model, config)
    config |= {"torch_dtype": main_dtype, "dtype": main_dtype}

    documents = {hub.CONFIG: config, hub.GENERATION: generation}
    if len(shards) > 1:
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        documents[hub.INDEX] = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    for name, document in documents.items():
        files[name] = json.dumps(document, indent=2, sort_keys=True).encode()
    _write_folder(out, files, shards, CheckpointSource(checkpoint))
    return ExportSummary(family, main_dtype, len(shards), total_bytes, notes)


def _choose_dtypes(
    checkpoint: Checkpoint, source: Mapping[str, Any], requested: str | None
) -> tuple[dict[str, torch.dtype], str]:
    """Return the dtype of each of our tensors, and the one that config.json declares.

    Unless one is `requested`, the pretrained model's dtypes are kept if they hold every value
    exactly. Otherwise the run's precision applies, because the updates of an fp32 run may be too
    small for bf16. What was loaded as fp32 stays so.
    """
    shapes, weights = checkpoint.model_shapes, CheckpointSource(checkpoint)
    original: dict[str, torch.dtype] = {}
    if source and requested is None:
        names = dict.fromkeys(shapes, source["dtype"]) | source["other_dtypes"]
        original = {name: getattr(torch, names[name]) for name in shapes}
        if all(
            torch.equal(rows, rows.to(dtype).float())
            for name, dtype in original.items()
            if dtype != torch.float32
            for rows in _read_in_chunks(_OutputTensor(shapes[name], dtype, name), weights)
        ):
            return original, source["dtype"]

    main_dtype = requested or DTYPE_NAMES[checkpoint.state.config["precision"]]
    if original and source["dtype"] == "float32":
        main_dtype = "float32"
    dtypes = dict.fromkeys(shapes, getattr(torch, main_dtype))
    for name in shapes:
        # Rounding a router's bias would change which experts are chosen.
        if name.endswith(ROUTER_BIAS) or original.get(name) == torch.float32:
            dtypes[name] = torch.float32
    return dtypes, main_dtype


def _plan_tensors(
    checkpoint: Checkpoint,
    family: Family,
    conversion: Conversion,
    dtypes: Mapping[str, torch.dtype],
) -> _Tensors:
    """Return the output tensors that hold the checkpoint's weights, by their exported names."""
    shapes, tensors = checkpoint.model_shapes, _Tensors()
    unties_head = "head.weight" not in shapes and not conversion.model.tie_embeddings
    for name, shape in shapes.items():
        orders = (order for end, order in conversion.row_orders.items() if name.endswith(end))
        row_order = next(orders, (0,))
        locations = family.names.locate(name, shape)
        if unties_head and name == "embed.weight":
            locations += family.names.locate("head.weight", shape)
        for location in locations:
            tensors[location.name] = _OutputTensor(
                location.shape, dtypes[name], name, location.our_index, row_order
            )
    return tensors


def _plan_shards(tensors: _Tensors, max_bytes: int) -> dict[str, _Tensors]:
    """Group the tensors into files, by file name. A tensor above `max_bytes` gets its own."""
    shards, size = [_Tensors()], 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.bytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.bytes
    if len(shards) == 1:
        return {hub.WEIGHTS: shards[0]}
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def _special_tokens(
    checkpoint: Checkpoint,
    model: ModelConfig,
    source_config: Mapping[str, Any],
    tokenizer_files: Mapping[str, bytes],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the BOS and EOS keys of config.json, and the generation config.

    Both keys are written even if they are null, or a reader would take the family's default.
    """
    bos = source_config.get("bos_token_id")
    if not source_config and hub.TOKENIZER in tokenizer_files:
        tokenizer = Tokenizer(tokenizer_files, "the checkpoint")
        bos = tokenizer.id_of(tokenizer.special_tokens_map.get("bos_token", ""))
    stops = stop_tokens(checkpoint)
    eos = stops if len(stops) > 1 else next(iter(stops), None)

    generation = json_asset(checkpoint, hub.GENERATION)
    if not generation:
        generation = {"bos_token_id": bos, "pad_token_id": model.pad_token_id}
    if generation.get("eos_token_id") != stops:
        generation["eos_token_id"] = eos
    return {"bos_token_id": bos, "eos_token_id": eos}, generation


def _aux_loss_keys(
    source_config: Mapping[str, Any], model: ModelConfig, config: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the source's auxiliary-loss keys, where they still describe what was trained."""
    key = "router_aux_loss_coef"
    if key not in source_config or key not in config:
        return {}
    if source_config.get("output_router_logits"):
        return {"output_router_logits": True}
    return {} if model.moe.balance_weight else {key: source_config[key]}


def _write_folder(
    out: Path, files: Mapping[str, bytes], shards: Mapping[str, _Tensors], source: CheckpointSource
) -> None:
    console = Console(stderr=True)
    with atomic_folder(out) as folder:
        for name, content in files.items():
            ChecksummedFile(folder / name, content).finish()
        for name in track(
            list(shards),
            "exporting",
            console=console,
            transient=True,
            disable=not console.is_terminal,
        ):
            _write_shard(folder / name, shards[name], source)


def _write_shard(path: Path, tensors: _Tensors, source: CheckpointSource) -> None:
    # The largest dtypes go first, so that every tensor is aligned to its element size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    file = ChecksummedFile(path, safetensors_header(shapes, {}, dtypes))
    for name, tensor in tensors.items():
        for fp32_rows in _read_in_chunks(tensor, source):
            rows = fp32_rows.to(tensor.dtype)
            if tensor.dtype == torch.float16 and (rows.isinf() & fp32_rows.isfinite()).any():
                raise UserError(f"{name} has values too large for fp16. Use --dtype bf16.")
            file.append(rows.view(-1).view(torch.uint8).numpy().data)
    file.finish()


def _read_in_chunks(tensor: _OutputTensor, source: CheckpointSource) -> Iterator[Tensor]:
    """Yield the tensor's values in fp32, in chunks of consecutive rows."""
    if not tensor.bytes:
        return
    num_rows, *row_shape = tensor.shape
    group = len(tensor.row_order)  # a chunk must not split a group of permuted rows
    chunk_rows = group * max(1, _CHUNK_ELEMENTS // (group * math.prod(row_shape)))
    for first in range(0, num_rows, chunk_rows):
        leading = [1] * len(tensor.our_index)
        chunk = torch.zeros(*leading, min(chunk_rows, num_rows - first), *row_shape)
        if tensor.our_name is not None:
            source.read(tensor.our_name, chunk, (*tensor.our_index, first, *[0] * len(row_shape)))
        if group > 1:
            chunk = chunk.view(-1, group, *row_shape)[:, list(tensor.row_order)].contiguous()
        yield chunk
