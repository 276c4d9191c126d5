"""A run's data: what is trained on, what is held out, and its vocabulary."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.config.run import RunConfig
from trainer.data.files import read_stdlib, read_text, read_tokens
from trainer.data.tokenizer import BYTE_VOCABULARY, BYTES, open_tokenizer
from trainer.errors import UserError

HELD_OUT = ""  # the name, among the evaluation sets, of the training data's own end
_LARGEST_VOCABULARY = 1 << 22  # that is taken from the data unasked
# Larger files are checked a batch at a time, so that a run need not read them through to start.
_LARGEST_SCAN = 1 << 28
_PROBES, _PROBE_TOKENS = 64, 4096


@dataclass(frozen=True)
class Samples:
    """Sample i is tokens i x S to i x S + S inclusive: S inputs and S labels."""

    source: str  # for messages
    tokens: np.ndarray
    seq_length: int

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self.seq_length

    def fingerprint(self) -> str:
        """Knows the same tokens under another path. Checkpoints hold it, so it cannot change."""
        digest = hashlib.sha256()
        for probe in range(_PROBES):
            start = probe * len(self.tokens) // _PROBES
            digest.update(self.tokens[start : start + _PROBE_TOKENS].astype("<i8").tobytes())
        return f"{len(self.tokens)}-{digest.hexdigest()[:16]}"

    def read(self, indices: np.ndarray, vocabulary: int) -> np.ndarray:
        """[n] -> [n, S + 1], int64"""
        rows = self.tokens[indices[:, None] * self.seq_length + np.arange(self.seq_length + 1)]
        _require_known_ids(self.source, rows, vocabulary)
        return np.asarray(rows, dtype=np.int64)


@dataclass(frozen=True)
class Corpus:
    whole: Samples  # the training data with its held-out end
    train: Samples
    evaluation: dict[str, Samples]

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.whole.fingerprint()


def _encoded(text: np.ndarray, tokenizer: str | None, source: str) -> np.ndarray:
    if tokenizer is None or tokenizer == BYTES:
        return text
    try:
        return open_tokenizer(tokenizer).encode_corpus(text)
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text, as a tokenizer needs. Convert it.") from None


def open_corpus(config: RunConfig) -> Corpus:
    data, length, batch = config.data, config.train.seq_length, config.train.global_batch_size

    def read_ids(key: str, path: Path) -> np.ndarray:
        return _encoded(read_text(key, path), data.tokenizer, f"{key}: {path}")

    if data.path is None:
        source, tokens = "data=stdlib", _encoded(read_stdlib(), data.tokenizer, "data=stdlib")
    else:
        read = read_tokens if data.kind == "tokens" else read_ids
        source, tokens = f"data.path: {data.path}", read("data.path", Path(data.path))
    split = len(tokens) - round(len(tokens) * data.eval_fraction)
    train = Samples(source, tokens[:split], length)
    if len(train) < batch:
        raise UserError(
            f"{source} is too short: it leaves {split:,} tokens to train on, and one step of "
            f"train.global_batch_size={batch} x train.seq_length={length} needs "
            f"{batch * length + 1:,}. Lower those, or use more data."
        )

    evaluation = {}
    for name, path in config.eval.sets.items():
        key = f"eval.sets.{name}"
        if not path.endswith(".npy") and data.tokenizer is None:
            raise UserError(f"{key}: {path} is text, but data.tokenizer is null. Give a .npy file.")
        read = read_tokens if path.endswith(".npy") else read_ids
        evaluation[name] = Samples(f"{key}: {path}", read(key, Path(path)), length)
        _require_a_sample(evaluation[name], "it has", "Lower that, or use a longer file.")
    if data.eval_fraction and config.eval.every:
        evaluation[HELD_OUT] = Samples(source, tokens[split:], length)
        holds = f"data.eval_fraction={data.eval_fraction} holds out"
        _require_a_sample(evaluation[HELD_OUT], holds, "Raise the fraction, or set eval.every=0.")
    return Corpus(Samples(source, tokens, length), train, evaluation)


def resolve_vocabulary(config: RunConfig, corpus: Corpus) -> int:
    """The model's vocabulary, checked against the data's ids."""
    named = [samples for name, samples in corpus.evaluation.items() if name != HELD_OUT]
    size, tokenizer = config.model.vocab_size, config.data.tokenizer
    if size is None and tokenizer is not None:
        size = BYTE_VOCABULARY if tokenizer == BYTES else open_tokenizer(tokenizer).size
    if size is None:
        # From this file alone: evaluating or not must not change the model.
        size = int(corpus.whole.tokens.max()) + 1
        if size > _LARGEST_VOCABULARY:
            raise UserError(
                f"{corpus.whole.source} holds the token id {size - 1}, which is more likely a "
                "padding mark than a token. Take it out, or set model.vocab_size."
            )
    for samples in [corpus.whole, *named]:
        if len(samples.tokens) <= _LARGEST_SCAN:
            _require_known_ids(samples.source, samples.tokens, size)
    return size


def _require_a_sample(samples: Samples, holds: str, remedy: str) -> None:
    if not len(samples):
        raise UserError(
            f"{samples.source} is too short to evaluate on: {holds} {len(samples.tokens):,} "
            f"tokens, and one sample of train.seq_length={samples.seq_length} needs "
            f"{samples.seq_length + 1}. {remedy}"
        )


def _require_known_ids(source: str, tokens: np.ndarray, vocabulary: int) -> None:
    lowest, highest = int(tokens.min(initial=0)), int(tokens.max(initial=0))
    if lowest < 0:
        raise UserError(f"{source} holds the token id {lowest}. Ids cannot be negative.")
    if highest >= vocabulary:
        raise UserError(
            f"{source} holds the token id {highest}, past the vocabulary of {vocabulary}. "
            f"Set model.vocab_size to at least {highest + 1}."
        )
