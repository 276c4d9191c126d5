"""The defaults that depend on the run: on its weights, its data, and its own checkpoint.

They are settled here, where it is still known which keys the user has given.
"""

import contextlib
import copy
import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.config.optimizer import OptimizerConfig
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import by_key, parse, resume_rules, set_keys, to_plain
from meshmoe.trainer.config.train import TrainConfig, count_steps
from meshmoe.trainer.data.corpus import MOST_DROPPED, conversation_edges, split_corpus
from meshmoe.trainer.data.sources import Opened, open_sources
from meshmoe.trainer.data.tokenizer import BYTES, open_tokenizer
from meshmoe.trainer.errors import UserError, listed

_LR, _WARMUP = "optimizer.lr", "schedule.warmup_steps"
_LENGTH, _BATCH = "train.seq_length", "train.global_batch_size"
_VOCABULARY, _TOO_LONG = "model.vocab_size", "data.too_long"
_DURATION = "train.steps", "train.tokens", "train.epochs"
# What is settled here or by a loaded model, and so may have been otherwise when a run began.
_DERIVED = _LR, _WARMUP, _LENGTH, _BATCH, _VOCABULARY, _TOO_LONG, "model.moe.balance_loss_weight"
_KEEPING = "checkpoint.keep", "checkpoint.keep_every"

_SHORT = TrainConfig().seq_length
_TUNING_LENGTH, _LONG_BATCH, _MOST_WARMUP = 512, 8, 100
_LENGTH_FOR_OUTLIERS = 8192  # past this, the length follows all but the longest 1%
_LARGEST_BYTE_MODEL = 1024  # of its vocabulary


def may_apply(plain: dict[str, Any]) -> bool:
    keys = "run_dir", "checkpoint.resume_from", "model.base_lr", "data.path", "data.sources"
    return any(by_key(plain, keys).values())


def settle(
    plain: dict[str, Any], given: Collection[str], *, runs: bool, job_dir: str | None
) -> RunConfig:
    """Parse `plain`, with a suitable value for each key that is not `given`.

    Unless the config `runs`, data that cannot be opened is no error. `job_dir` is the folder of a
    sweep's job, which stands for `run_dir`.
    """

    def with_values(values: dict[str, Any]) -> RunConfig:
        changed = copy.deepcopy(plain)
        set_keys(changed, {key: one for key, one in values.items() if not is_within(key, given)})
        return parse(RunConfig, changed)

    config = with_values({})
    own = history.newest_state(job_dir or config.run_dir)
    saved = own or history.newest_state(config.checkpoint.resume_from)
    if saved is None:
        if runs and "data.tokenizer" not in given:
            _require_tokenizer(config)
        return with_values(_for_a_new_run(config, given))
    if own is None:
        kept = _for_a_branch(saved, config)
    elif job_dir is None:
        fixed = [key for key, rule in resume_rules().items() if rule == "fixed"]
        kept = _saved(saved, [*fixed, *_KEEPING, "train.steps", "data.skip_steps"])
    else:
        kept = _for_a_job(saved, config, given)
    if _TOO_LONG not in by_key(saved.config, [_TOO_LONG]) and _has_read_the_chats(saved, config):
        kept[_TOO_LONG] = "drop"  # before that key, any number could be dropped
    if any(key in given for key in _DURATION):
        kept.pop("train.steps", None)
    try:
        resumed = with_values(kept)
    except UserError:  # they contradict the command, and the resume will say where
        kept = {key: value for key, value in kept.items() if key in _DERIVED}
        resumed = with_values(kept)
    before = by_key(plain, kept)
    shown = [
        f"{key}={value}"
        for key, value in kept.items()
        if not is_within(key, given) and before.get(key) not in (value, None)
    ]
    if shown and runs and getattr(rank_from_environment(), "index", 0) == 0:
        print(f"note     as in the checkpoint: {listed(shown)}", file=sys.stderr)
    return resumed


def _saved(saved: RunState, keys: list[str]) -> dict[str, Any]:
    """Return a checkpoint's values of these keys, but no class: only the user names code."""
    return by_key(saved.config, (k for k in keys if not k.endswith(("._target_", ".arguments"))))


def _for_a_branch(saved: RunState, config: RunConfig) -> dict[str, Any]:
    """Return the parent's model, order of samples and sizes, and any rate that carries over."""
    model = [key for key in resume_rules() if key.startswith("model.")]
    values = _saved(saved, [*model, "seed", "data.shuffle", "data.eval_fraction", *_DERIVED])
    if (saved.config["optimizer"]["kind"] == "sgd") != (config.optimizer.kind == "sgd"):
        values[_LR] = _rate(config) or OptimizerConfig().lr
    return values


def _for_a_job(saved: RunState, config: RunConfig, given: Collection[str]) -> dict[str, Any]:
    """Return a new job's defaults, or else the ones that this job of a sweep has had.

    The sweep's table must rank what its command says, so no value that was typed is kept.
    """
    values = _saved(saved, [*_DERIVED, *_KEEPING])
    plain = by_key(to_plain(RunConfig()), [_LR, _WARMUP, _LENGTH, _BATCH])
    fresh = plain | _for_a_new_run(config, given)
    if config.model.path or config.checkpoint.init_from:
        del plain[_WARMUP]  # it has followed the run's length, which may change
    return values | {key: fresh[key] for key in plain if values[key] != plain[key]}


def _has_read_the_chats(saved: RunState, config: RunConfig) -> bool:
    with contextlib.suppress(UserError):
        chats = {one.fingerprint for one in open_sources(config).sources.values() if one.is_chat}
        return bool(chats) and chats <= {one.fingerprint for one in saved.data.values()}
    return False


def _rate(config: RunConfig) -> float | None:
    model = config.model
    if config.optimizer.kind == "sgd":  # these rates are for updates of a normalised size
        return None
    if model.path is not None:
        return 2e-5 if model.hidden_size < 2048 else 1e-5
    if (parent := history.newest_state(config.checkpoint.init_from)) is None:
        return model.base_lr
    optimizer, is_tuned = parent.config["optimizer"], parent.config["checkpoint"]["init_from"]
    if optimizer["kind"] == "sgd" or not optimizer["lr"]:
        return (model.base_lr or OptimizerConfig().lr) / 10
    return float(f"{optimizer['lr'] / (1 if is_tuned else 10):.6g}")


def _require_tokenizer(config: RunConfig) -> None:
    model = config.model
    if (
        model.path
        and config.data.tokenizer == BYTES
        and (model.vocab_size or 0) > _LARGEST_BYTE_MODEL
    ):
        raise UserError(
            f"model.path: {model.path} has no tokenizer, and bytes would mean nothing to its "
            f"{model.vocab_size:,} ids. Set data.tokenizer to the one that it was trained with, or "
            "to bytes if you mean that."
        )


def _for_a_new_run(config: RunConfig, given: Collection[str]) -> dict[str, Any]:
    values: dict[str, Any] = {} if (rate := _rate(config)) is None else {_LR: rate}
    is_trained = bool(config.model.path or config.checkpoint.init_from)
    if not is_trained and (_LENGTH in given or config.data.kind in ("stdlib", "text")):
        return values
    try:
        opened = open_sources(config)
    except UserError:  # the run will say so, and a plan can do without
        opened = None
    shapes = _batch_shapes(config, opened, given, is_trained)
    train, samples = _first_that_fills(config, opened, shapes)
    values |= {_LENGTH: train.seq_length, _BATCH: train.global_batch_size}
    if is_trained:
        with contextlib.suppress(UserError):
            values[_WARMUP] = min(_MOST_WARMUP, -(-count_steps(train, samples) // 10))
        if opened and (size := _tokenizer_size(config, opened)) > (config.model.vocab_size or size):
            values[_VOCABULARY] = size
    return values


def _conversation_lengths(opened: Opened) -> list[np.ndarray]:
    every = *opened.sources.values(), *opened.sets.values()
    return [np.diff(conversation_edges(tokens)) for tokens in every if tokens.is_chat]


def _batch_shapes(
    config: RunConfig, opened: Opened | None, given: Collection[str], is_trained: bool
) -> list[TrainConfig]:
    """Return the lengths and batch sizes that would do, the best first."""
    train = config.train
    if _LENGTH in given:
        return [train]
    parent = history.newest_state(config.checkpoint.init_from)
    context = config.model.max_position_embeddings or 0
    trained_at = max(context, parent.config["train"]["seq_length"] if parent else 0)
    best = min(_TUNING_LENGTH, trained_at) if is_trained and trained_at else _SHORT
    least = min(best, _SHORT)
    for lengths in _conversation_lengths(opened) if opened else []:
        most = int(np.quantile(lengths, 1 - MOST_DROPPED, method="inverted_cdf"))
        needed = int(lengths[lengths <= max(most, _LENGTH_FOR_OUTLIERS)].max())
        needed += -needed % _SHORT
        least = max(least, min(needed, trained_at) if config.model.path else needed)
    shapes = []
    for length in sorted({max(least, best), max(least, best // 2), least}, reverse=True):
        is_long = length > _SHORT and _BATCH not in given
        batch = _LONG_BATCH if is_long else train.global_batch_size
        shapes.append(replace(train, seq_length=length, global_batch_size=batch))
    return shapes


def _first_that_fills(
    config: RunConfig, opened: Opened | None, shapes: list[TrainConfig]
) -> tuple[TrainConfig, int]:
    """Return the first with which the data fills a step and an evaluation, and its samples."""
    if opened is None:
        return shapes[0], 0
    for train in shapes:
        with contextlib.suppress(UserError):
            return train, len(split_corpus(replace(config, train=train), opened).train)
    return shapes[-1], 0


def _tokenizer_size(config: RunConfig, opened: Opened) -> int:
    if (name := opened.tokenizer) is None or name == BYTES:
        return 0
    return open_tokenizer(name, revision=config.model.revision_of(name)).size
