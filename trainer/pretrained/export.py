"""A checkpoint to a folder that transformers and servers load. It holds a few rows at a time."""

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
from meshmoe.models.families import vllm
from meshmoe.models.families.config_out import fitting_family, write_config
from meshmoe.models.families.families import QWEN2_MOE, Family
from meshmoe.models.families.names import blanks, parts
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS, SOURCE
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, new_folder, safetensors_header
from meshmoe.trainer.config.fields import DTYPE_NAMES
from meshmoe.trainer.data.tokenizer import Tokenizer, chat_templates, with_chat_templates
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.saved import model_config, saved_tokenizer_files, stop_tokens
from meshmoe.trainer.pretrained.source import Saved, Shape

_ELEMENTS_AT_ONCE = 1 << 22
_CONTEXT = "max_position_embeddings"


class _Entry(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    ours: str | None = None  # None: it is all zeros
    our_index: Shape = ()
    row_order: Shape = (0,)  # which of our rows each row is, within each run of this many

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Exported(NamedTuple):
    family: Family
    dtype: str
    shards: int
    bytes: int
    notes: list[str]


def export(
    checkpoint: Checkpoint, out: Path, dtype: str | None, shard_bytes: int, *, for_vllm: bool = True
) -> Exported:
    model, source = model_config(checkpoint), json.loads(checkpoint.files.get(SOURCE, b"{}"))
    try:
        source_type = source.get("config", {}).get("model_type")
        family = fitting_family(model, source_type, for_vllm=for_vllm)
    except ValueError as error:
        raise UserError(str(error)) from None
    served = vllm.converted(model, family) if for_vllm else model
    row_orders = _interleaving(model) if served.latent != model.latent else {}
    dtypes, usual = _dtypes(checkpoint, source, dtype)
    entries = {
        name: _Entry(shape, getattr(torch, usual)) for name, shape in blanks(family, model).items()
    }
    for name, shape in checkpoint.model_shapes.items():
        order = row_orders.get(name.partition(".attention.")[2], (0,))
        untied = name == "embed.weight" and model.tie_embeddings and not served.tie_embeddings
        head = parts(family, "head.weight", shape) if untied else []
        for part in (*parts(family, name, shape), *head):
            entries[part.name] = _Entry(part.shape, dtypes[name], name, part.our_index, order)

    files = saved_tokenizer_files(checkpoint)
    if hub.TEMPLATE in files:  # tools differ in which place they read first
        files = with_chat_templates(files, chat_templates(files))
    config = write_config(served, family, checkpoint.state.config["train"]["seq_length"])
    notes = [] if files else ["The run had no data.tokenizer, so the folder has none."]
    if for_vllm:
        longest = vllm.longest_context(model, family)
        if longest is not None and config[_CONTEXT] > longest:
            config[_CONTEXT] = longest
            notes.append(f"It declares a context of {longest}, where vLLM's YaRN positions end.")
        if setting := vllm.refuses(model, family):
            notes.append(f"vLLM does not load this family with {setting}.")
    marks = {"bos_token_id": _bos_id(source.get("config", {}), files)}
    generation = marks | {"pad_token_id": model.pad_token_id}
    generation = json.loads(checkpoint.files.get(hub.GENERATION, b"{}")) or generation
    # Left out, either would take the family's default.
    stops = stop_tokens(checkpoint)
    marks["eos_token_id"] = stops if len(stops) > 1 else next(iter(stops), None)
    if generation.get("eos_token_id") != stops:
        generation["eos_token_id"] = marks["eos_token_id"]
    config |= marks | _aux_loss_keys(source.get("config", {}), model, config)
    config |= {"torch_dtype": usual, "dtype": usual}
    shards = list(_in_shards(entries, shard_bytes))
    names = [f"model-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)]
    total = sum(entry.bytes for entry in entries.values())
    texts = {hub.CONFIG: config, hub.GENERATION: generation}
    if len(shards) > 1:
        places = {tensor: file for file, own in zip(names, shards, strict=True) for tensor in own}
        texts[hub.INDEX] = {"metadata": {"total_size": total}, "weight_map": places}
    written = {
        name: json.dumps(text, indent=2, sort_keys=True).encode() for name, text in texts.items()
    }
    written |= files

    with new_folder(out) as folder:
        for name, content in written.items():
            ChecksummedFile(folder / name, content).finish()
        screen, work = (
            Console(stderr=True),
            zip(names if len(shards) > 1 else [hub.WEIGHTS], shards, strict=True),
        )
        for name, shard in track(
            list(work), "exporting", console=screen, transient=True, disable=not screen.is_terminal
        ):
            _write_shard(folder / name, shard, Saved(checkpoint))
    if family is QWEN2_MOE and len(set(config.get("layer_types", []))) > 1:
        notes.append("Only some layers have a window, which needs transformers 5 in this family.")
    return Exported(family, usual, len(shards), total, notes)


def _dtypes(
    checkpoint: Checkpoint, source: Mapping[str, Any], wanted: str | None
) -> tuple[dict[str, torch.dtype], str]:
    """Return each tensor's dtype, and the usual one.

    Unasked, they are the loaded model's if those hold every value exactly. Otherwise that is the
    run's precision: an fp32 run's updates may be too small for bf16. What came as fp32 stays so.
    """
    shapes, saved = checkpoint.model_shapes, Saved(checkpoint)
    loaded: dict[str, torch.dtype] = {}
    if source and wanted is None:
        names = dict.fromkeys(shapes, source["dtype"]) | source["other_dtypes"]
        loaded = {name: getattr(torch, names[name]) for name in shapes}
        narrow = (name for name in shapes if loaded[name] != torch.float32)
        if all(
            torch.equal(rows, rows.to(loaded[name]).float())
            for name in narrow
            for rows in _runs_of_rows(_Entry(shapes[name], loaded[name], name), saved)
        ):
            return loaded, source["dtype"]
    usual = wanted or DTYPE_NAMES[checkpoint.state.config["precision"]]
    if loaded and source["dtype"] == "float32":
        usual = "float32"
    # Rounding the routers' bias would change which experts are chosen.
    wide = {n for n in shapes if n.endswith(ROUTER_BIAS) or loaded.get(n) == torch.float32}
    return {
        name: torch.float32 if name in wide else getattr(torch, usual) for name in shapes
    }, usual


def _interleaving(model: ModelConfig) -> dict[str, Shape]:
    """Return the row orders that turn MLA's RoPE pairs (i, i + half) into (2i, 2i + 1).

    Queries and keys are permuted alike, so every attention score stays as it is.
    """
    half = model.rotated_size // 2

    def after(unrotated: int) -> Shape:
        pairs = (unrotated + pair + side * half for pair in range(half) for side in (0, 1))
        return *range(unrotated), *pairs

    query, key = after(model.head_size - model.rotated_size), after(model.latent.kv_rank or 0)
    return {"q_proj.weight": query, "q_b_proj.weight": query, "kv_a_proj.weight": key}


def _bos_id(source: Mapping[str, Any], files: Mapping[str, bytes]) -> Any:
    if source or hub.TOKENIZER not in files:
        return source.get("bos_token_id")
    tokenizer = Tokenizer(files, "the checkpoint")
    return tokenizer.id_of(tokenizer.marks.get("bos_token", ""))


def _aux_loss_keys(
    source: Mapping[str, Any], model: ModelConfig, config: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the source's own keys of the auxiliary loss, where they still say what was trained."""
    if "router_aux_loss_coef" not in source.keys() & config.keys():
        return {}
    if source.get("output_router_logits"):
        return {"output_router_logits": True}
    return (
        {} if model.moe.balance_weight else {"router_aux_loss_coef": source["router_aux_loss_coef"]}
    )


def _in_shards(entries: Mapping[str, _Entry], most: int) -> Iterator[dict[str, _Entry]]:
    shard, size = dict[str, _Entry](), 0
    for name, entry in entries.items():
        if shard and size + entry.bytes > most:
            yield shard
            shard, size = {}, 0
        shard[name], size = entry, size + entry.bytes
    yield shard


def _write_shard(path: Path, entries: Mapping[str, _Entry], source: Saved) -> None:
    # The widest first, so that every tensor starts at a multiple of its element's size.
    ordered = dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))
    shapes = {name: entry.shape for name, entry in ordered.items()}
    dtypes = {name: str(entry.dtype).removeprefix("torch.") for name, entry in ordered.items()}
    file = ChecksummedFile(path, safetensors_header(shapes, {}, dtypes))
    for name, entry in ordered.items():
        for wide in _runs_of_rows(entry, source):
            rows = wide.to(entry.dtype)
            if entry.dtype == torch.float16 and (rows.isinf() & wide.isfinite()).any():
                raise UserError(f"{name} has values too large for fp16. Use --dtype bf16.")
            file.append(rows.view(-1).view(torch.uint8).numpy().data)
    file.finish()


def _runs_of_rows(entry: _Entry, source: Saved) -> Iterator[Tensor]:
    rows, *rest = entry.shape
    period = len(entry.row_order)
    count = period * max(1, _ELEMENTS_AT_ONCE // max(1, period * math.prod(rest)))
    for first in range(0, rows if entry.bytes else 0, count):
        box = torch.zeros(*[1] * len(entry.our_index), min(count, rows - first), *rest)
        if entry.ours is not None:
            source.read(entry.ours, box, (*entry.our_index, first, *[0] * len(rest)))
        if period > 1:
            box = box.view(-1, period, *rest)[:, list(entry.row_order)].contiguous()
        yield box
