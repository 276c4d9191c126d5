"""A run's data: what is trained on, and what is held out."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.mixture import Mixture
from meshmoe.trainer.data.samples import Packs, Samples, Windows
from meshmoe.trainer.data.sources import ONLY, Opened, open_sources
from meshmoe.trainer.data.tokens import Tokens
from meshmoe.trainer.errors import UserError

MOST_DROPPED = 0.01  # of a source's conversations, without `data.too_long`


@dataclass(frozen=True)
class Corpus:
    train: Mixture
    evaluation: dict[str, Samples]  # each source's held-out end under its name, and `eval.sets`
    tokenizer: str | None  # a value for data.tokenizer
    tokenizer_fingerprint: str | None
    passed_over: list[Path]  # files in a training folder that are named for evaluation

    @property
    def held_out(self) -> dict[str, float]:
        """The evaluation sets that are the sources' own ends, each with its share of the run."""
        shares = self.train.shares.items()
        return {name: float(share) for name, share in shares if name in self.evaluation}

    @property
    def fingerprint(self) -> str:
        sources = self.train.sources
        return sources[ONLY].tokens.fingerprint if ONLY in sources else "mixture"

    @property
    def separates_documents(self) -> bool:
        return any(samples.separates_documents for samples in self.all_samples())

    def all_samples(self) -> Iterator[Samples]:
        yield from self.train.sources.values()
        yield from self.evaluation.values()


def open_corpus(config: RunConfig) -> Corpus:
    return split_corpus(config, open_sources(config))


def split_corpus(config: RunConfig, opened: Opened, unseen: float = 1.0) -> Corpus:
    """Cut the sources into samples. Only the last `unseen` of each may be evaluated on."""
    data, evaluated = config.data, min(config.data.eval_fraction, unseen)
    weights = {name: source.weight for name, source in data.sources.items()} or {ONLY: 1.0}
    train, evaluation = {}, {}
    for name, tokens in opened.sets.items():
        _, evaluation[name] = _split(config, opened, tokens, 1.0)
        _require_a_sample(evaluation[name], "it has", "Lower that, or use a longer file.")
    for name, tokens in opened.sources.items():
        train[name], held_out = _split(config, opened, tokens, data.eval_fraction)
        _require_enough(train[name], config.train.global_batch_size if name == ONLY else 1)
        if evaluated < data.eval_fraction:
            _, held_out = _split(config, opened, tokens, evaluated)
        if evaluated and config.eval.every:
            holds = f"data.eval_fraction={data.eval_fraction} holds out"
            _require_a_sample(held_out, holds, "Raise the fraction, or set eval.every=0.")
            evaluation[name] = held_out
    unmarked = [one for one in opened.sources.values() if not opened.has_borders(one)]
    if len(unmarked) < len(opened.sources):  # beside others, a text file may be one document
        unmarked = [one for one in unmarked if not one.is_text]
    if data.mask_documents and unmarked:
        raise UserError(
            f"data.mask_documents=true, but {unmarked[0].source} does not "
            "say where its documents end. Set data.end_token to the id that ends them, or use "
            "`meshmoe prepare`."
        )
    return Corpus(
        Mixture(train, weights),
        evaluation,
        opened.tokenizer,
        opened.fingerprint,
        opened.passed_over,
    )


def _split(
    config: RunConfig, opened: Opened, tokens: Tokens, fraction: float
) -> tuple[Samples, Samples]:
    """All but the last `fraction`, and that."""
    length, size = config.train.seq_length, len(tokens)
    if tokens.is_chat:
        edges, too_long = conversation_edges(tokens), config.data.too_long
        count, truncate = len(edges) - 1, too_long == "truncate"
        if too_long is None:
            _require_room(tokens.source, np.diff(edges), length)
        cut = count - max(round(count * fraction), fraction > 0)
        return (
            Packs(tokens, edges[: cut + 1], length, truncate),
            Packs(tokens, edges[cut:], length, truncate),
        )
    masked, cut = config.data.mask_documents, size - round(size * fraction)
    end_token = opened.end_token_of(tokens) if masked else None
    return (
        Windows(tokens, range(cut), length, masked, end_token),
        Windows(tokens, range(cut, size), length, masked, end_token),
    )


def conversation_edges(tokens: Tokens) -> np.ndarray:
    """Return where each conversation starts, and where the last one ends."""
    return np.append(tokens.starts(0, len(tokens)), len(tokens))


def _require_room(source: str, lengths: np.ndarray, seq_length: int) -> None:
    if (dropped := int((lengths > seq_length).sum())) > MOST_DROPPED * len(lengths):
        raise UserError(
            f"{source}: {dropped:,} of {len(lengths):,} conversations are longer than "
            f"train.seq_length={seq_length}, and the longest has {lengths.max():,} tokens. Raise "
            "the length, or add data.too_long=drop or data.too_long=truncate."
        )


def _require_enough(samples: Samples, count: int) -> None:
    source, length = samples.tokens.source, samples.seq_length
    if len(samples) >= count:
        return
    step = f"one step of train.global_batch_size={count} x " if count > 1 else "one sample of "
    if isinstance(samples, Packs):
        remedy = "Raise the length" if samples.packing.too_long else "Lower those"
        raise UserError(
            f"{source} does not fill {step}train.seq_length={length}: it gives {samples.packing}. "
            f"{remedy}, or use more data."
        )
    raise UserError(
        f"{source} is too short: it leaves {len(samples.span):,} tokens to train on, and {step}"
        f"train.seq_length={length} needs {count * length + 1:,}. Lower those, or use more data."
    )


def _require_a_sample(samples: Samples, holds: str, remedy: str) -> None:
    source, length = samples.tokens.source, samples.seq_length
    if len(samples):
        return
    if isinstance(samples, Packs):
        raise UserError(
            f"{source} gives nothing to evaluate on: {holds} no conversation that fits "
            f"train.seq_length={length}. Raise that, or set eval.every=0."
        )
    raise UserError(
        f"{source} is too short to evaluate on: {holds} {len(samples.span):,} tokens, and one "
        f"sample of train.seq_length={length} needs {length + 1}. {remedy}"
    )
