"""Exports a checkpoint as a Hugging Face model that transformers and inference servers load.

It first plans everything: the family, the config, and each output tensor's name and dtype. Only
then does it write, through `export_tensors.py`.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.fields import DTYPE_NAMES, MAX_MTP_LAYERS
from meshmoe.models.families.base import Conversion, Family
from meshmoe.models.families.registry import choose_family, family_of
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS, SOURCE
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, atomic_folder
from meshmoe.trainer.data.tokenizer import Tokenizer, chat_templates, with_chat_templates
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained import export_multimodal, image_processor, untrained
from meshmoe.trainer.pretrained.base import checkpoint_source
from meshmoe.trainer.pretrained.export_fp8 import in_fp8
from meshmoe.trainer.pretrained.export_tensors import (
    OutputTensor,
    OutputTensors,
    plan_shards,
    plan_tensors,
    read_rows,
    row_chunks,
    write_shard,
)
from meshmoe.trainer.pretrained.huggingface import KEY, PROCESSOR_RECORD
from meshmoe.trainer.pretrained.saved import (
    json_asset,
    model_config,
    saved_tokenizer_files,
    stop_tokens,
)
from meshmoe.trainer.pretrained.source import WeightSource
from meshmoe.trainer.pretrained.tensor_files import FLOAT_DTYPES, TensorFiles
from meshmoe.trainer.stores import Location

_MTP_KEY = re.compile("mtp|nextn")


class ExportSummary(NamedTuple):
    """What was written, for the command to report."""

    architecture: str
    dtype: str
    num_files: int
    bytes: int
    notes: list[str]


def export(
    checkpoint: Checkpoint,
    out: Location,
    dtype: str | None,
    shard_bytes: int,
    *,
    for_vllm: bool = True,
    trained_only: bool = False,
    source_path: str | None = None,
) -> ExportSummary:
    """Write the checkpoint's model to the new folder `out`, in files of up to `shard_bytes`.

    With `for_vllm`, settings that vLLM would compute wrongly are converted or refused. Unless
    `trained_only`, the pretrained model's untrained tensors are read from it or `source_path`,
    and so is the base into which adapters are merged. The `dtype` fp8 leaves the rest in bf16.
    """
    is_fp8, dtype = dtype == "fp8", "bfloat16" if dtype == "fp8" else dtype
    model, source = model_config(checkpoint), json_asset(checkpoint, SOURCE)
    source_config = source.get("config", {})
    origin = family_of(source_config) if source_config else None
    source_text = origin.text_config(source_config) if origin else {}
    files = saved_tokenizer_files(checkpoint)
    notes = [] if files else ["The run had no data.tokenizer, so the folder has none."]
    image_tokens = export_multimodal.image_tokens(model, files, source_config)
    if model.vision and not image_tokens:
        model = model.without_vision()
        notes.append("Its vision encoder has seen no image and has no token, and is left out.")
    family = _choose_family(model, origin, for_vllm=for_vllm, trained_only=trained_only)
    # Stacked experts keep their source's form, so that they come back bit for bit.
    converts = for_vllm and not (family is origin and family.transposes_experts)
    conversion = family.convert_for_vllm(model) if converts else Conversion(model, {})
    trained_length = checkpoint.state.config["train"]["seq_length"]
    config = family.write_text_config(conversion.model, trained_length)

    if hub.TEMPLATE in files:  # tools differ in where they look first, so leave only one place
        files = with_chat_templates(files, chat_templates(files))
    if family.forces_tokenizer_class:
        files = _with_pinned_tokenizer_class(files, is_source_family=family is origin)
    notes += _vllm_notes(family, model, config) if for_vllm else []
    notes += family.export_notes(model)
    if left_out := model.mtp.num_layers - len(family.exported_mtp_layers(model)):
        notes.append(
            f"{left_out} of its MTP layers have no place in this family, and are left out."
        )

    weights = checkpoint_source(checkpoint, moved_to=source_path)
    dtypes, main_dtype = _choose_dtypes(checkpoint, weights, source, dtype)
    token_ids, generation = _special_tokens(checkpoint, model, source_text, files)
    config |= token_ids | _aux_loss_keys(source_text, model, config)
    config |= {"torch_dtype": main_dtype, "dtype": main_dtype}

    carried: OutputTensors = {}
    if source_path and not (untrained.RECORD in source or checkpoint.has_adapters):
        raise UserError("--source has no effect: this checkpoint needs no pretrained tensors.")
    if untrained.RECORD in source and not trained_only:
        if family is origin and not conversion.row_orders:
            stored, folder = untrained.open_untrained(source, source_path)
            carried = _carried_tensors(source, stored, main_dtype, converts=dtype is not None)
            files |= hub.read_files(KEY, folder, hub.PROCESSOR_FILES)
        else:
            notes.append(
                "The pretrained model's untrained tensors do not fit it, and are left out."
            )
    if any(untrained.is_mtp_tensor(name, source_config) for name in carried):
        # The source says how many there are. If it is silent, servers assume one.
        config = {key: value for key, value in config.items() if not _MTP_KEY.search(key)}
        config |= {key: value for key, value in source_text.items() if _MTP_KEY.search(key)}

    was_wrapped = family.is_wrapped(source_config)
    wrapper = family.wrapper if model.vision or (was_wrapped and not trained_only) else None
    if wrapper:
        config = wrapper.wrap(config, model, source_config if was_wrapped else {}) | image_tokens
    if model.vision:
        files |= image_processor.write_processor(model.vision, source.get(PROCESSOR_RECORD, {}))
    layout = export_multimodal.stored_layout(
        family, source if family is origin else {}, wrapped=wrapper is not None
    )
    tensors = {
        name: OutputTensor(shape, getattr(torch, main_dtype))
        for name, shape in family.placeholder_tensors(model, layout).items()
    }
    tensors |= plan_tensors(weights.shapes, dtypes, family, conversion, layout)
    notes += export_multimodal.expert_notes(family, model, conversion, tensors) if for_vllm else []
    carried = {name: tensor for name, tensor in carried.items() if name not in tensors}
    tensors |= _with_grown_copies(carried, tensors, family, model)
    if is_fp8:
        tensors, scheme = in_fp8(tensors, model)
        config, main_dtype = config | scheme, "FP8 and bfloat16"
    shards = plan_shards(tensors, shard_bytes)
    total_bytes = sum(tensor.bytes for tensor in tensors.values())

    documents = {hub.CONFIG: config, hub.GENERATION: generation}
    if len(shards) > 1:
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        documents[hub.INDEX] = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    for name, document in documents.items():
        files[name] = json.dumps(document, indent=2, sort_keys=True).encode()
    _write_folder(out, files, shards, weights)
    return ExportSummary(
        (wrapper or family).architecture, main_dtype, len(shards), total_bytes, notes
    )


def _choose_family(
    model: ModelConfig, origin: Family | None, *, for_vllm: bool, trained_only: bool
) -> Family:
    if origin and trained_only and not (model.vision or origin.has_text_class):
        origin = None
    try:
        return choose_family(model, origin.model_type if origin else None, for_vllm=for_vllm)
    except ValueError as error:
        raise UserError(str(error)) from None


def _with_pinned_tokenizer_class(
    files: dict[str, bytes], *, is_source_family: bool
) -> dict[str, bytes]:
    """Keep `AutoTokenizer` from putting Qwen's pre-tokenizer in place of another tokenizer's.

    It honours the declared class only if there is an `auto_map`. The file that this names runs
    only with `trust_remote_code=True`.
    """
    settings = json.loads(files.get(hub.TOKENIZER_CONFIG, b"{}"))
    is_qwens = is_source_family and str(settings.get("tokenizer_class")).startswith("Qwen")
    if is_qwens or hub.TOKENIZER not in files:
        return files
    name = "PreTrainedTokenizerFast"  # it takes tokenizer.json as it is
    auto_map = {"AutoTokenizer": [None, f"tokenization_plain.{name}"]}
    settings |= {"tokenizer_class": name, "auto_map": auto_map}
    return files | {
        hub.TOKENIZER_CONFIG: json.dumps(settings, indent=2).encode(),
        "tokenization_plain.py": f"from transformers import {name}\n".encode(),
    }


def _vllm_notes(family: Family, model: ModelConfig, config: dict[str, Any]) -> Iterator[str]:
    """Shorten the context that `config` declares to what vLLM can serve, and yield the caveats."""
    context = family.vllm_max_context(model)
    if context is not None and config["max_position_embeddings"] > context:
        config["max_position_embeddings"] = context
        yield f"It declares a context of {context}, where vLLM's YaRN positions end."
    if setting := family.vllm_refusal(model):
        yield f"vLLM does not load this family with {setting}."


def _carried_tensors(
    source: Mapping[str, Any], stored: TensorFiles, main_dtype: str, *, converts: bool
) -> OutputTensors:
    """Plan the untrained tensors. They keep their dtype, unless the user `converts` the model."""
    tensors = {}
    for name in source[untrained.RECORD]["tensors"]:
        dtype = FLOAT_DTYPES.get(stored.tensors[name].dtype, main_dtype)
        if converts and not name.endswith("correction_bias"):
            dtype = main_dtype
        tensors[name] = OutputTensor(
            stored.tensors[name].shape, getattr(torch, dtype), files=stored
        )
    return tensors


def _with_grown_copies(
    carried: OutputTensors, trained: OutputTensors, family: Family, model: ModelConfig
) -> OutputTensors:
    """Replace the MTP layers' copies of the embedding and the head, if tokens have been added."""
    layers = range(model.num_layers, model.num_layers + MAX_MTP_LAYERS)
    copies = {name: ours for name, ours in family.mtp_copies(layers).items() if name in carried}
    for name, ours in copies.items():
        (location,) = family.locate(ours, (), model)
        current = trained.get(location.name)
        if current is not None and current.shape != carried[name].shape:
            carried = carried | {name: current}
    return carried


def _choose_dtypes(
    checkpoint: Checkpoint, weights: WeightSource, source: Mapping[str, Any], requested: str | None
) -> tuple[dict[str, torch.dtype], str]:
    """Return the dtype of each of our tensors, and the one that config.json declares.

    Unless one is `requested`, the pretrained model's dtypes are kept if they hold every value
    exactly. Otherwise the run's precision applies, because the updates of an fp32 run may be too
    small for bf16. What was loaded as fp32 stays so.
    """
    shapes = weights.shapes
    original: dict[str, torch.dtype] = {}
    if source and requested is None:
        names = dict.fromkeys(shapes, source["dtype"]) | source["other_dtypes"]
        original = {name: getattr(torch, names[name]) for name in shapes}
        if all(
            torch.equal(rows, rows.to(dtype).float())
            for name, dtype in original.items()
            if dtype != torch.float32
            for span in row_chunks(shapes[name])
            for rows in [read_rows(weights, name, (), span)]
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
    out: Location,
    files: Mapping[str, bytes],
    shards: Mapping[str, OutputTensors],
    source: WeightSource,
) -> None:
    console = Console(stderr=True)
    with atomic_folder(out) as folder:
        for name in track(
            list(shards),
            "exporting",
            console=console,
            transient=True,
            disable=not console.is_terminal,
        ):
            write_shard(folder / name, shards[name], source)
        # In an object store, other tools take a folder for a model once it has its config.
        for name in sorted(files, key=lambda name: name == hub.CONFIG):
            ChecksummedFile(folder / name, files[name]).finish()
