"""Chooses where a run's initial weights come from, and which files its checkpoints carry.

A checkpoint takes precedence over `model.path`, and with neither the weights are random. The
source is wrapped if the vocabulary has grown, and again if a dense model is upcycled.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.families.registry import family_of
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.tokenizer import BYTES, tokenizer_files
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.pretrained.added_tokens import (
    ResizedSource,
    added_token_ids,
    with_stored_vocabulary,
)
from meshmoe.trainer.pretrained.huggingface import KEY, HuggingFaceSource
from meshmoe.trainer.pretrained.saved import model_config
from meshmoe.trainer.pretrained.source import CheckpointSource, WeightSource, saved_shapes
from meshmoe.trainer.pretrained.upcycle import UpcycledSource, dense_config, upcycling_notes


@dataclass(frozen=True)
class InitialWeights:
    """What a run starts from."""

    source: WeightSource | None = None
    """None if the weights are random, or are restored from a checkpoint unchanged."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The assets of every checkpoint: the tokenizer, and the record of a pretrained model."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the run's summary."""


def is_dense(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's model has no experts."""
    return not checkpoint.state.config["model"]["moe"]["num_experts"]


def initial_weights(
    config: RunConfig,
    checkpoint: Checkpoint | None = None,
    *,
    resumes: bool = False,
    compare_tied_head: bool = False,
) -> InitialWeights:
    """Return what a run starts from, and refuse weights that do not fit its model.

    `checkpoint` is the one that the run starts from, if any. If it `resumes` that checkpoint, the
    weights are restored unchanged. See `HuggingFaceSource` for `compare_tied_head`.
    """
    model = config.model
    inherited = checkpoint.read_assets() if checkpoint else {}
    files = _with_run_tokenizer(inherited, config)

    source: WeightSource
    notes: list[str] = []
    if checkpoint is not None and not resumes:
        source, old_tokenizer = CheckpointSource(checkpoint), inherited
        upcycles = model.upcycle and is_dense(checkpoint)
        new_mtp_layers = max(0, model.mtp.num_layers - model_config(checkpoint).mtp.num_layers)
    elif checkpoint is None and model.path is not None:
        source = pretrained = _open_pretrained(model, compare_tied_head)
        files |= pretrained.assets()
        old_tokenizer, upcycles = tokenizer_files(model.path, KEY, model.revision), model.upcycle
        new_mtp_layers = len(pretrained.new_mtp_layers)
        notes += pretrained.notes(upcycled=upcycles)
        if config.data.tokenizer == BYTES:
            notes.append("text is read as bytes, and not with a tokenizer of the model's")
    else:
        return InitialWeights(None, files)

    if new_mtp_layers:
        notes.append(f"{new_mtp_layers} of model.mtp's layers start anew")
    assert model.vocab_size is not None
    resized = ResizedSource(source, model.vocab_size, added_token_ids(old_tokenizer, files))
    if resized.num_new_rows:
        source = resized
        notes.append(f"{resized.num_new_rows:,} new tokens start at the mean of the others' rows")
    if upcycles:
        source = UpcycledSource(source, model, config.seed)
        notes += upcycling_notes(model)
    if isinstance(source, CheckpointSource) and not new_mtp_layers:
        return InitialWeights(None, files, notes)
    return InitialWeights(source, files, [*notes, *_check_custom_modules(model, source)])


def _with_run_tokenizer(assets: dict[str, bytes], config: RunConfig) -> dict[str, bytes]:
    """Return a copy of `assets` in which the run's tokenizer, if it has one, replaces theirs."""
    if (tokenizer := config.data.tokenizer) is None:
        return dict(assets)
    files = {name: content for name, content in assets.items() if name not in hub.TOKENIZER_FILES}
    if tokenizer != BYTES:
        files |= tokenizer_files(tokenizer, revision=config.model.revision_of(tokenizer))
    return files


def _open_pretrained(model: ModelConfig, compare_tied_head: bool) -> HuggingFaceSource:
    """Open `model.path` as the model that it stores, before upcycling and added tokens."""
    assert model.path is not None
    config = hub.read_json(KEY, hub.local_folder(KEY, model.path, model.revision) / hub.CONFIG)
    stored = dense_config(model) if model.upcycle else model
    stored = with_stored_vocabulary(stored, family_of(config).text_config(config)["vocab_size"])
    return HuggingFaceSource(stored, compare_tied_head=compare_tied_head)


def _check_custom_modules(model: ModelConfig, source: WeightSource) -> Iterator[str]:
    """Refuse a user's class that drops loaded tensors, and yield a note on any that it adds."""
    if not model.has_custom_code:
        return
    shapes = saved_shapes(meta_model(model))
    if dropped := [name for name, shape in source.shapes.items() if shapes.get(name) != shape]:
        target = model._target_ or model.moe.router._target_
        raise UserError(f"{KEY}: {target} has no place for {listed(summarise(dropped)[:3])}.")
    if new := [n for n in shapes if n not in source.shapes and not n.endswith(ROUTER_BIAS)]:
        yield f"these are not in the loaded weights, and start anew: {listed(summarise(new))}"
