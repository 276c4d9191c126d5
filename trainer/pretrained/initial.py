"""Chooses where a run's initial weights come from, and which files its checkpoints carry.

A checkpoint takes precedence over `model.path`, and with neither the weights are random. The
source is wrapped if the vocabulary has grown, and again if a dense model is upcycled. Under
LoRA those weights are the frozen base, and the adapters are new, a checkpoint's or PEFT's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.families.registry import family_of
from meshmoe.models.vision.encoder import is_vision
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import BASE, ROUTER_BIAS, TEACHER, BaseRecord, to_json
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.tokenizer import BYTES, tokenizer_files
from meshmoe.trainer.errors import NoEffectError, UserError, listed
from meshmoe.trainer.pretrained.added_tokens import (
    ResizedSource,
    added_token_ids,
    with_stored_vocabulary,
)
from meshmoe.trainer.pretrained.base import BaseSource, MergedSource, pin_base, saved_base
from meshmoe.trainer.pretrained.huggingface import HuggingFaceSource
from meshmoe.trainer.pretrained.peft_source import WithPeftAdapter
from meshmoe.trainer.pretrained.pinned import Hasher, unpinned
from meshmoe.trainer.pretrained.saved import model_config
from meshmoe.trainer.pretrained.settings import KEY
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
    restores: bool = False
    """Whether the checkpoint's tensors are then loaded as they are: all weights, or adapters."""


def is_dense(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's model has no experts."""
    return not checkpoint.state.config["model"]["moe"]["num_experts"]


def initial_weights(
    config: RunConfig,
    checkpoint: Checkpoint | None = None,
    *,
    resumes: bool = False,
    compare_tied_head: bool = False,
    hasher: Hasher | None = None,
) -> InitialWeights:
    """Return what a run starts from, and refuse weights that do not fit its model.

    `checkpoint` is the one that the run starts from, if any. If it `resumes` that checkpoint, the
    weights are restored unchanged. See `HuggingFaceSource` for `compare_tied_head`. With a
    `hasher`, a LoRA base is pinned by its checksums, or checked against them.
    """
    model, lora = config.model, config.lora
    inherited = checkpoint.read_assets() if checkpoint else {}
    files = _with_run_tokenizer(inherited, config)
    for name in (BASE, TEACHER):
        files.pop(name, None)
    base = None
    if checkpoint is not None and checkpoint.has_adapters:
        base = saved_base(checkpoint, lora.base_path)
        base = pin_base(base, hasher, "lora.base_path") if hasher else base
    elif lora.base_path and not resumes:
        raise NoEffectError(
            "lora.base_path is only for a LoRA checkpoint's base.", "lora.base_path"
        )

    source: WeightSource | None = None
    notes: list[str] = []
    upcycles = False
    if checkpoint is not None and not resumes:
        source = MergedSource(checkpoint, base) if base else CheckpointSource(checkpoint)
        old_tokenizer, upcycles = inherited, model.upcycle and is_dense(checkpoint)
        new_mtp_layers = max(0, model.mtp.num_layers - model_config(checkpoint).mtp.num_layers)
    elif checkpoint is None and model.path is not None:
        source = pretrained = _open_pretrained(model, compare_tied_head)
        files |= pretrained.assets()
        old_tokenizer, upcycles = tokenizer_files(model.path, KEY, model.revision), model.upcycle
        new_mtp_layers = len(pretrained.new_mtp_layers)
        notes += pretrained.notes(upcycled=upcycles)
        if config.data.tokenizer == BYTES:
            notes.append("text is read as bytes, and not with a tokenizer of the model's")
    if source is not None:
        added = added_token_ids(old_tokenizer, files)
        source = _fitted(source, config, added, new_mtp_layers, notes, upcycles=upcycles)

    if lora:
        continues = base is not None
        if base is None:
            path = str(checkpoint.folder) if checkpoint else model.path
            base = BaseRecord(
                unpinned(path, model.revision) if path else None, upcycles, config.seed
            )
            base = pin_base(base, hasher, "lora.base_path") if hasher else base
        source = BaseSource(base, model)
        if lora.path and not resumes:
            if continues:
                raise UserError("lora.path and checkpoint.init_from both have adapters. Drop one.")
            source = WithPeftAdapter(source, config)
            notes.append(f"the adapters start as those in {lora.path}")
        if base.source is None:
            notes.append("LoRA adapts a random base. To adapt a trained one, give model.path")
        return InitialWeights(source, files | {BASE: to_json(base)}, notes, restores=continues)
    if source is None or (
        isinstance(source, CheckpointSource)
        and not (new_mtp_layers or _lacks_encoder(source, model))
    ):
        return InitialWeights(None, files, notes, restores=checkpoint is not None)
    return InitialWeights(source, files, [*notes, *_check_custom_modules(model, source)])


def _lacks_encoder(source: WeightSource, model: ModelConfig) -> bool:
    return bool(model.vision) and not any(map(is_vision, source.shapes))


def _fitted(
    source: WeightSource,
    config: RunConfig,
    added: range,
    new_mtp_layers: int,
    notes: list[str],
    *,
    upcycles: bool,
) -> WeightSource:
    """Add the `added` tokens and any experts to a source, and to `notes` what starts anew."""
    model = config.model
    assert model.vocab_size is not None
    resized = ResizedSource(source, model.vocab_size, added)
    has_new_encoder = _lacks_encoder(source, model)
    new_parts = {
        f"{resized.num_new_rows:,} new tokens": resized.num_new_rows,
        "new MTP layers": new_mtp_layers,
        "new vision layers": has_new_encoder,
    }
    if config.lora and (new := next(filter(new_parts.get, new_parts), None)):
        raise UserError(
            f"The model would get {new}, which LoRA leaves frozen and so untrained. Train them "
            "first with lora=none and train.freeze, and adapt that run."
        )
    if has_new_encoder:
        notes.append("the loaded model has no vision encoder, so model.vision starts anew")
    if new_mtp_layers:
        notes.append(f"{new_mtp_layers} of model.mtp's layers start anew")
    if resized.num_new_rows:
        source = resized
        notes.append(f"{resized.num_new_rows:,} new tokens start at the mean of the others' rows")
    if upcycles:
        source = UpcycledSource(source, model, config.seed)
        notes += upcycling_notes(model)
    return source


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
    config = hub.read_json(KEY, hub.model_folder(KEY, model.path, model.revision) / hub.CONFIG)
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
