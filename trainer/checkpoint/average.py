"""Writes the mean of several checkpoints' weights as a checkpoint (Izmailov et al., 2018).

It works in one process, on one block of a global tensor at a time, so its memory depends on neither
the size of the model nor the number of checkpoints. The result has no optimizer state.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.changes import WEIGHT_SOURCE_KEYS
from meshmoe.trainer.checkpoint.format import (
    BASE,
    FORMAT,
    MODEL,
    PLAIN_FORMAT,
    REFERENCE,
    AveragedStep,
    Chunk,
    FileRecord,
    RunState,
    TensorRecord,
)
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.storage import fp32_bytes
from meshmoe.trainer.checkpoint.writing import (
    ChecksummedFile,
    atomic_folder,
    chunks_header,
    write_metadata,
)
from meshmoe.trainer.config.fine_tuning import LoraConfig, ObjectiveConfig
from meshmoe.trainer.config.schema import flatten, parse, to_plain
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location

Shape = tuple[int, ...]

BLOCK_ELEMENTS = 1 << 22
FILE_BYTES = 1 << 32  # a tensor that is larger gets a file of its own
# The keys of `model` that may differ: they decide only how it starts or is trained, or they are
# several spellings of the shapes, which are compared directly.
_MAY_DIFFER = (
    *("path", "revision", "ignore_settings", "upcycle", "init_std", "base_lr", "fc_type", "fp8."),
    *("make_vocab_size_divisible_by", "mamba.dt_", "mtp.loss_weight", "moe.capacity_factor"),
    *("moe.balance_loss_weight", "moe.z_loss_weight", "moe.lbl_process_group"),
    *("moe.router.jitter", "moe.router.bias"),
    *("ffn_hidden_size", "expansion_ratio", "moe.ffn_hidden_size"),
)


class Weights(Protocol):
    """The weights that a checkpoint computes with: any adapters are merged into them."""

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """The global shape of each tensor, by its name in the model."""

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        """Fill `target` with the slice of a tensor that starts at `offsets`."""


class Input(NamedTuple):
    """A checkpoint to average."""

    checkpoint: Checkpoint
    weights: Mapping[str, Weights]  # by prefix: the model's, and with DPO the reference's


def require_same_model(checkpoints: Sequence[Checkpoint]) -> None:
    """Refuse checkpoints whose models compute different functions, or whose tokenizers differ."""
    first, *others = checkpoints
    for other in others:
        ours, theirs = (dict(flatten(to_plain(_model(one)))) for one in (first, other))
        lines = [
            f"model.{key}: {json.dumps(ours.get(key))} and {json.dumps(theirs.get(key))}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key) and not key.startswith(_MAY_DIFFER)
        ]
        if not _same_tokenizer(first, other):
            names = (one.state.tokenizer.get("name") or "none" for one in (first, other))
            lines.insert(0, f"the tokenizers, whose ids differ: {' and '.join(names)}")
        _refuse_differences(first, other, lines)


def require_same_init(checkpoints: Sequence[Checkpoint]) -> None:
    """Refuse runs from different random weights: their units do not correspond to each other."""
    by_seed = {}
    for one in checkpoints:
        config = dict(flatten(one.state.config))
        if not any(map(config.get, WEIGHT_SOURCE_KEYS)):
            by_seed[config["seed"]] = one.folder
    if len(by_seed) > 1:
        first, second, *_ = (f"{folder} (seed={seed})" for seed, folder in by_seed.items())
        raise UserError(
            f"{first} and {second} began with different random weights, so their mean is no "
            "trained model. Average the steps of one run, or runs that branch from one checkpoint."
        )


def average(inputs: Sequence[Input], out: Location) -> RunState:
    """Write the mean of the inputs' weights and buffers to `out`, and return its state.

    The config and the tokenizer are those of the input at the highest step.
    """
    newest = max(reversed(inputs), key=lambda one: one.checkpoint.state.step)
    for other in inputs:
        ours, theirs = newest.weights[MODEL].shapes, other.weights[MODEL].shapes
        names = (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
        lines = [f"{n}: {ours.get(n, 'absent')} and {theirs.get(n, 'absent')}" for n in names]
        _refuse_differences(newest.checkpoint, other.checkpoint, lines[:3])

    checkpoints = [one.checkpoint for one in inputs]
    reference = _records(newest, REFERENCE)  # `eval` scores a DPO run against it
    if reference and any(_records(one, REFERENCE) != reference for one in inputs):
        reference = {}
    records = _records(newest, MODEL) | reference
    state = _state(newest.checkpoint, checkpoints, has_reference=bool(reference))
    assets = {name: one for name, one in newest.checkpoint.read_assets().items() if name != BASE}
    with atomic_folder(out) as folder:
        files, index = {}, {}
        for number, group in enumerate(_by_file(records)):
            file = f"rank-{number:05d}.safetensors"
            files[file] = _write_means(folder / file, group, inputs)
            for name, record in group.items():
                chunk = Chunk(file, (0,) * len(record.shape), record.shape)
                index[name] = replace(record, chunks=(chunk,))
        write_metadata(folder, "checkpoint", files, state, index, assets)
    return state


def _model(checkpoint: Checkpoint) -> ModelConfig:
    return parse(ModelConfig, checkpoint.state.config["model"], "model.")


def _same_tokenizer(*pair: Checkpoint) -> bool:
    """Compare the fingerprints, or where one is unknown, the tokenizers' files."""
    one, other = (checkpoint.state.tokenizer.get("fingerprint") for checkpoint in pair)
    if one and other:
        return bool(one == other)
    return len({checkpoint.manifest.files.get(hub.TOKENIZER) for checkpoint in pair}) == 1


def _refuse_differences(one: Checkpoint, other: Checkpoint, lines: list[str]) -> None:
    if lines:
        heading = f"{one.folder} and {other.folder} cannot be averaged. They differ in"
        raise UserError("\n  ".join([heading, *lines]) + "\nGive checkpoints of one model.")


def _records(source: Input, prefix: str) -> dict[str, TensorRecord]:
    """Describe the tensors under a prefix. Of those, a LoRA checkpoint lists only the buffers."""
    checkpoint = source.checkpoint
    if prefix not in source.weights:
        return {}
    axes = {name: record.axes for name, record in checkpoint.tensors.items()}
    if checkpoint.has_adapters:
        specs = parameter_specs(meta_model(_model(checkpoint)))
        axes |= {prefix + name: spec.stored_axes for name, spec in specs.items()}
    shapes = sorted(source.weights[prefix].shapes.items())
    return {prefix + name: TensorRecord(shape, axes[prefix + name]) for name, shape in shapes}


def _state(newest: Checkpoint, inputs: Sequence[Checkpoint], *, has_reference: bool) -> RunState:
    """Return the newest input's state, without what was measured on or kept for its own weights."""
    states = [checkpoint.state for checkpoint in inputs]
    config = newest.state.config | {"lora": to_plain(LoraConfig())}
    if config.get("objective", {}).get("kind") == "dpo" and not has_reference:
        config["objective"] = to_plain(ObjectiveConfig())
    stop_tokens = {token for one in states for token in one.tokenizer.get("stop_tokens", [])}
    unseen = (min(one.unseen_fraction, one.config["data"]["eval_fraction"]) for one in states)
    return replace(
        newest.state,
        loss=None,
        eval_loss=None,
        optimizer_updates=0,
        loss_scale=None,
        tokenizer=newest.state.tokenizer | {"stop_tokens": sorted(stop_tokens)},
        config=config,
        format=FORMAT if has_reference else PLAIN_FORMAT,
        unseen_fraction=min(unseen),
        diverged=False,
        expert_load=None,
        callbacks={},
        stop_reason=None,
        average_of=tuple(AveragedStep(str(one.folder), one.state.step) for one in inputs),
    )


def _by_file(records: Mapping[str, TensorRecord]) -> Iterator[dict[str, TensorRecord]]:
    """Split the tensors into files, which several ranks can then checksum side by side."""
    group, size = dict[str, TensorRecord](), 0
    for name, record in records.items():
        if group and size + record.bytes > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name], size = record, size + record.bytes
    yield group


def _write_means(
    path: Location, records: Mapping[str, TensorRecord], inputs: Sequence[Input]
) -> FileRecord:
    shapes = {name: record.shape for name, record in records.items()}
    origins = {name: [0] * len(shape) for name, shape in shapes.items()}
    file = ChecksummedFile(path, chunks_header(shapes, origins))
    for name, shape in shapes.items():
        for offsets, sizes in _blocks(shape):
            file.append(fp32_bytes(_mean(inputs, name, offsets, sizes)))
    return file.finish()


def _blocks(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Yield the offsets and sizes of contiguous blocks that tile a tensor, in row-major order."""
    dim = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= BLOCK_ELEMENTS)
    inner = shape[dim + 1 :]
    rows = BLOCK_ELEMENTS // math.prod(inner)
    for *outer, start in itertools.product(*map(range, shape[:dim]), range(0, shape[dim], rows)):
        sizes = *[1] * dim, min(rows, shape[dim] - start), *inner
        yield (*outer, start, *[0] * len(inner)), sizes


def _mean(inputs: Sequence[Input], name: str, offsets: Shape, sizes: Shape) -> Tensor:
    """Return a block's mean. It is summed in fp64, which keeps a frozen weight exact."""
    total, block = torch.zeros(sizes, dtype=torch.float64), torch.empty(sizes)
    group, slash, inner = name.partition("/")
    for one in inputs:
        one.weights[group + slash].read(inner, block, offsets)
        total += block
    return total.div_(len(inputs))
