"""The defaults that depend on the run: on its initial weights, its data and its checkpoints.

A new run gets a learning rate, warmup, sequence length and batch size that suit its model and data:
fine-tuning needs a lower rate than pretraining, and conversations must fit in a sequence. A resumed
run gets the values in its checkpoint, so that the command need not repeat them. In both cases, a
key that the user has set keeps its value.
"""

import contextlib
import copy
import logging
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.models.config.fp8 import FP8_KEYS
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import (
    by_key,
    parse,
    resume_rules,
    set_keys,
    to_plain,
    validate_key,
)
from meshmoe.trainer.config.train import OptimizerConfig, TrainConfig, count_steps
from meshmoe.trainer.data.corpus import MAX_DROPPED_FRACTION, conversation_offsets, split_corpus
from meshmoe.trainer.data.sources import OpenedSources, open_sources
from meshmoe.trainer.data.tokenizer import BYTES, open_tokenizer
from meshmoe.trainer.errors import UserError, listed

logger = logging.getLogger(__name__)

_LR = "optimizer.lr"
_WARMUP = "schedule.warmup_steps"
_SEQ_LENGTH = "train.seq_length"
_BATCH_SIZE = "train.global_batch_size"
_VOCAB_SIZE = "model.vocab_size"
_TOO_LONG = "data.too_long"
_DURATION_KEYS = "train.steps", "train.tokens", "train.epochs"
_RETENTION_KEYS = "checkpoint.keep", "checkpoint.keep_every"
_STORAGE_KEYS = "optimizer.state_dtype", "optimizer.master_dtype"
# The keys whose defaults come from this file or from a loaded model. Deriving them again could give
# other values than the run began with, so a resume reads them from the checkpoint.
_DERIVED_KEYS = (
    *(_LR, _WARMUP, _SEQ_LENGTH, _BATCH_SIZE, _VOCAB_SIZE, _TOO_LONG),
    *("model.moe.balance_loss_weight", "lora.rank", "lora.alpha"),
)

_BASE_SEQ_LENGTH = TrainConfig().seq_length
_FINE_TUNING_SEQ_LENGTH = 512
_BATCH_SIZE_FOR_LONG_SEQUENCES = 8
_LORA_LR = 2e-4
_MAX_WARMUP_STEPS = 100
_OUTLIER_LENGTH = 8192  # beyond this, the longest 1% of conversations need not fit
_MAX_BYTE_LEVEL_VOCAB_SIZE = 1024


def may_apply(values: dict[str, Any]) -> bool:
    """Return whether the config names a run, a model or data that defaults could depend on."""
    keys = "run_dir", "checkpoint.resume_from", "model.base_lr", "data.path", "data.sources"
    return any(by_key(values, [*keys, "lora.apply_modules", "lora.path"]).values())


def parse_with_defaults(
    values: dict[str, Any], explicit: Collection[str], *, will_run: bool, job_dir: str | None
) -> RunConfig:
    """Validate `values`, with the run's defaults at the keys that are not `explicit`."""

    def parse_with(defaults: dict[str, Any]) -> RunConfig:
        merged = copy.deepcopy(values)
        set_keys(merged, {k: v for k, v in defaults.items() if not is_within(k, explicit)})
        return parse(RunConfig, merged)

    config = parse_with(_presets_left_out(values, explicit) if job_dir is None else {})
    if saved := history.newest_state(job_dir or config.run_dir):
        if job_dir is None:
            restored = _resume_defaults(saved)
        else:
            restored = _sweep_job_defaults(saved, config, explicit)
    elif saved := history.newest_state(config.checkpoint.resume_from):
        restored = _branch_defaults(saved, config)
    else:
        if will_run and "data.tokenizer" not in explicit:
            _require_tokenizer(config)
        return parse_with(_new_run_defaults(config, explicit))

    if not by_key(saved.config, [_TOO_LONG]) and _trained_on_these_chats(saved, config):
        restored[_TOO_LONG] = "drop"  # what runs did before this key existed
    if any(key in explicit for key in _DURATION_KEYS):
        restored.pop("train.steps", None)
    if "model.fc_type" in explicit and config.model.fc_type != "fp8":
        restored = {key: value for key, value in restored.items() if key not in FP8_KEYS}
    if config.optimizer.reuse_fp32_param:
        restored.pop("optimizer.master_dtype", None)
    try:
        config = parse_with(restored)
    except UserError:  # the checkpoint contradicts the command, and the resume will say where
        restored = {key: value for key, value in restored.items() if key in _DERIVED_KEYS}
        config = parse_with(restored)
    if will_run:
        _log_restored(restored, values, explicit)
    return config


# Defaults from a checkpoint


def _saved_values(saved: RunState, keys: list[str]) -> dict[str, Any]:
    """Return a checkpoint's values at these keys, except classes: only the user may name code."""
    return by_key(saved.config, (k for k in keys if not k.endswith(("._target_", ".arguments"))))


def _presets_left_out(values: dict[str, Any], explicit: Collection[str]) -> dict[str, Any]:
    """Return a resumed run's `lora` and `objective`, if the command gives only keys below them."""
    run_dir, keys = validate_key("run_dir", values.get("run_dir")), list[str]()
    for preset, *needed in (("objective.kind", "objective.teacher"), ("lora.apply_modules",)):
        section = preset.partition(".")[0]
        if preset not in explicit and any(key.startswith(f"{section}.") for key in explicit):
            keys += [preset, *needed]
    saved = history.newest_state(run_dir) if keys else None
    return _saved_values(saved, keys) if saved else {}


def _resume_defaults(saved: RunState) -> dict[str, Any]:
    """Return what a resumed run may not change, with its length, rounding and retention."""
    fixed = [key for key, rule in resume_rules().items() if rule == "fixed"]
    others = "train.steps", "data.skip_steps", "objective.teacher"
    return _saved_values(saved, [*fixed, *_RETENTION_KEYS, *_STORAGE_KEYS, *FP8_KEYS, *others])


def _branch_defaults(parent: RunState, config: RunConfig) -> dict[str, Any]:
    """Return what a `resume_from` branch inherits: the model, data order and derived keys."""
    model_keys = [key for key in resume_rules() if key.startswith("model.")]
    order_keys = ["seed", "data.shuffle", "data.eval_fraction", "train.batch_size_ramp"]
    defaults = _saved_values(parent, [*model_keys, *order_keys, *_DERIVED_KEYS])
    if config.optimizer.has_state:
        defaults |= _saved_values(parent, list(_STORAGE_KEYS))
    if not config.lora:
        defaults = {key: value for key, value in defaults.items() if not key.startswith("lora.")}
    # SGD's learning rate is on a different scale from that of the other optimizers.
    if (parent.config["optimizer"]["kind"] == "sgd") != (config.optimizer.kind == "sgd"):
        defaults[_LR] = _default_lr(config) or OptimizerConfig().lr
    return defaults


def _sweep_job_defaults(
    saved: RunState, config: RunConfig, explicit: Collection[str]
) -> dict[str, Any]:
    """Return the defaults of a sweep's job that already has a checkpoint.

    A sweep's table must rank the settings that its command gives. A saved hyperparameter that is
    not the schema's default may have come from an earlier command line, so it is derived again. If
    the result differs from the checkpoint's, the resume reports that.
    """
    restored = _saved_values(saved, [*_DERIVED_KEYS, *_RETENTION_KEYS])
    schema = by_key(to_plain(RunConfig()), [_LR, _WARMUP, _SEQ_LENGTH, _BATCH_SIZE])
    derived = schema | _new_run_defaults(config, explicit)
    if config.fine_tunes:
        del schema[_WARMUP]  # keep the saved warmup: it followed the run's length, which may change
    return restored | {key: derived[key] for key in schema if restored[key] != schema[key]}


def _trained_on_these_chats(saved: RunState, config: RunConfig) -> bool:
    """Return whether the config has conversations, all of which the saved run was reading."""
    try:
        sources = open_sources(config).sources.values()
        chats = {source.fingerprint for source in sources if source.is_chat}
    except UserError:
        return False
    return bool(chats) and chats <= {source.fingerprint for source in saved.data.values()}


def _log_restored(
    restored: dict[str, Any], values: dict[str, Any], explicit: Collection[str]
) -> None:
    """Tell the user which values come from the checkpoint, where the command alone gave others."""
    composed = by_key(values, restored)
    changed = [
        f"{key}={value}"
        for key, value in restored.items()
        if not is_within(key, explicit) and composed.get(key) not in (value, None)
    ]
    rank = rank_from_environment()
    if changed and (rank is None or rank.index == 0):
        logger.info("note     as in the checkpoint: %s", listed(changed))


# Defaults of a new run


def _new_run_defaults(config: RunConfig, explicit: Collection[str]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if (lr := _default_lr(config)) is not None:
        defaults[_LR] = lr
    if config.lora.path:
        defaults |= _adapter_defaults(config, explicit)
    fine_tunes = config.fine_tunes
    if not fine_tunes and (_SEQ_LENGTH in explicit or config.data.kind in ("stdlib", "text")):
        return defaults  # no other default depends on the data, so it is not opened
    try:
        data = open_sources(config)
    except UserError:  # a run reports this later, and a plan can do without the data
        data = None
    train, num_samples = _first_that_fits(config, data, _batch_shapes(config, data, explicit))
    defaults[_SEQ_LENGTH] = train.seq_length
    defaults[_BATCH_SIZE] = train.global_batch_size
    if fine_tunes:
        with contextlib.suppress(UserError):
            steps = train.batch_sizes.full_steps(count_steps(train, num_samples))
            defaults[_WARMUP] = min(_MAX_WARMUP_STEPS, math.ceil(steps / 10))
        tokenizer_size = _tokenizer_size(config, data) if data else 0
        if config.model.vocab_size and tokenizer_size > config.model.vocab_size:
            defaults[_VOCAB_SIZE] = tokenizer_size  # the embeddings grow for the added tokens
    return defaults


def _adapter_defaults(config: RunConfig, explicit: Collection[str]) -> dict[str, Any]:
    """Return the least rank that holds a PEFT adapter, and the alpha that keeps its scale."""
    from meshmoe.trainer.pretrained.peft_source import PeftAdapter  # it imports torch

    if config.lora.path is None or config.model.vocab_size is None:
        return {}
    adapter = PeftAdapter(config.lora.path, config.model)
    rank = config.lora.rank if "lora.rank" in explicit else adapter.needed_rank()
    return {"lora.rank": rank, "lora.alpha": adapter.scale * rank}


def _default_lr(config: RunConfig) -> float | None:
    """Return a learning rate that suits the initial weights, or None to keep the preset's."""
    if config.optimizer.kind == "sgd":  # the rates below assume normalised updates, as Adam's are
        return None
    lr = _LORA_LR if config.lora else _lr_for_all_weights(config)
    if lr is not None and config.objective.kind == "dpo":  # it is meant to move the model less
        return float(f"{lr / 10:.6g}")
    return lr


def _lr_for_all_weights(config: RunConfig) -> float | None:
    model = config.model
    if model.path is not None:
        return 2e-5 if model.hidden_size < 2048 else 1e-5
    parent = history.newest_state(config.checkpoint.init_from)
    if parent is None:
        return model.base_lr
    # Fine-tune at a tenth of the pretraining rate.
    optimizer = parent.config["optimizer"]
    if optimizer["kind"] == "sgd" or not optimizer["lr"]:
        return (model.base_lr or OptimizerConfig().lr) / 10
    parent_was_fine_tuned = parent.config["checkpoint"]["init_from"]
    lr = optimizer["lr"] if parent_was_fine_tuned else optimizer["lr"] / 10
    return float(f"{lr:.6g}")


def _batch_shapes(
    config: RunConfig, data: OpenedSources | None, explicit: Collection[str]
) -> list[TrainConfig]:
    """Return candidates for the sequence length and the batch size, the longest sequences first."""
    train = config.train
    if _SEQ_LENGTH in explicit:
        return [train]
    context_length = config.model.max_position_embeddings or 0
    if parent := history.newest_state(config.checkpoint.init_from):
        context_length = max(context_length, parent.config["train"]["seq_length"])
    preferred = _BASE_SEQ_LENGTH
    if config.fine_tunes and context_length:
        preferred = min(_FINE_TUNING_SEQ_LENGTH, context_length)

    needed = _length_for_conversations(data) if data else 0
    if config.model.path:
        needed = min(needed, context_length)
    shortest = max(min(preferred, _BASE_SEQ_LENGTH), needed)
    lengths = {max(shortest, preferred), max(shortest, preferred // 2), shortest}

    shapes = []
    for length in sorted(lengths, reverse=True):
        batch_size = train.global_batch_size
        if length > _BASE_SEQ_LENGTH and _BATCH_SIZE not in explicit:
            batch_size = _BATCH_SIZE_FOR_LONG_SEQUENCES
        shapes.append(replace(train, seq_length=length, global_batch_size=batch_size))
    return shapes


def _length_for_conversations(data: OpenedSources) -> int:
    """Return the sequence length that fits the data's conversations, or 0 if it has none."""
    longest = 0
    for tokens in (*data.sources.values(), *data.sets.values()):
        if tokens.is_chat:
            lengths = np.diff(conversation_offsets(tokens))
            quantile = int(np.quantile(lengths, 1 - MAX_DROPPED_FRACTION, method="inverted_cdf"))
            longest = max(longest, int(lengths[lengths <= max(quantile, _OUTLIER_LENGTH)].max()))
    return longest + -longest % _BASE_SEQ_LENGTH  # rounded up to a multiple


def _first_that_fits(
    config: RunConfig, data: OpenedSources | None, shapes: list[TrainConfig]
) -> tuple[TrainConfig, int]:
    """Return the first shape for which there is enough data, and its count of training samples."""
    if data is None:
        return shapes[0], 0
    for train in shapes:
        with contextlib.suppress(UserError):  # too little for one step and an evaluation
            return train, len(split_corpus(replace(config, train=train), data).train)
    return shapes[-1], 0


def _tokenizer_size(config: RunConfig, data: OpenedSources) -> int:
    name = data.tokenizer
    if name is None or name == BYTES:
        return 0
    return open_tokenizer(name, revision=config.model.revision_of(name)).size


def _require_tokenizer(config: RunConfig) -> None:
    """Refuse to fall back to bytes for a pretrained model that was trained with a tokenizer."""
    model = config.model
    is_byte_level = (model.vocab_size or 0) <= _MAX_BYTE_LEVEL_VOCAB_SIZE
    if model.path and config.data.tokenizer == BYTES and not is_byte_level:
        raise UserError(
            f"model.path: {model.path} has no tokenizer, and bytes would mean nothing to its "
            f"{model.vocab_size:,} ids. Set data.tokenizer to the one that it was trained with, or "
            "to bytes if you mean that."
        )
