"""Splits a run's sources into training and evaluation samples, and sizes the vocabulary.

The last `data.eval_fraction` of each source is held out whether or not the run evaluates, so that
turning evaluation on never changes what is trained on. Data that cannot serve the config, because
it is too short or its ids do not fit, is refused here, before any rank starts.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.block_cache import BlockCache
from meshmoe.trainer.data.images import common_settings
from meshmoe.trainer.data.mixture import Mixture
from meshmoe.trainer.data.pixels import ImageSettings
from meshmoe.trainer.data.remote import DataPath
from meshmoe.trainer.data.samples import Packs, Samples, Windows
from meshmoe.trainer.data.sources import SINGLE_SOURCE, OpenedSources, open_sources
from meshmoe.trainer.data.tokenizer import BYTE_VOCABULARY, BYTES, open_tokenizer
from meshmoe.trainer.data.tokens import MAX_SCANNED_TOKENS, Tokens, require_known_ids
from meshmoe.trainer.errors import UserError

logger = logging.getLogger(__name__)

MAX_DROPPED_FRACTION = 0.01  # of a source's conversations, unless `data.too_long` is set

_MAX_INFERRED_VOCABULARY = 1 << 22
_MAX_SEARCHED_TOKENS = 1 << 34  # in a search for the largest id


@dataclass(frozen=True)
class Corpus:
    """All the data of a run."""

    train: Mixture
    evaluation: dict[str, Samples]  # each source's held-out tail under its name, and `eval.sets`
    tokenizer: str | None  # a value for data.tokenizer
    tokenizer_fingerprint: str | None
    skipped_files: list[DataPath]  # in a training folder, but named as an evaluation split
    images: ImageSettings | None = None  # None: no source and no evaluation set has an image

    @property
    def held_out(self) -> dict[str, float]:
        """The mixture proportion of each source whose held-out tail is evaluated."""
        proportions = self.train.proportions.items()
        return {name: float(value) for name, value in proportions if name in self.evaluation}

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the only source, or "mixture"."""
        sources = self.train.sources
        return sources[SINGLE_SOURCE].tokens.fingerprint if SINGLE_SOURCE in sources else "mixture"

    @property
    def separates_documents(self) -> bool:
        """Whether any sample needs document masking."""
        return any(samples.separates_documents for samples in self.all_samples())

    @cached_property
    def trains_on_images(self) -> bool:
        """Whether any sample that training draws has an image."""
        sources = self.train.sources.items()
        return any(self.train.weights[name] and len(one.image_grids()) for name, one in sources)

    @property
    def cache(self) -> BlockCache | None:
        """The cache that the remote training sources share, or None if all are local."""
        return next(filter(None, (one.tokens.cache for one in self.train.sources.values())), None)

    def all_samples(self) -> Iterator[Samples]:
        """Yield each training source, and then each evaluation set."""
        yield from self.train.sources.values()
        yield from self.evaluation.values()


def open_corpus(config: RunConfig) -> Corpus:
    """Open the config's data, and split it into samples."""
    return split_corpus(config, open_sources(config))


def split_corpus(config: RunConfig, opened: OpenedSources, unseen: float = 1.0) -> Corpus:
    """Split opened sources into samples.

    Evaluation uses at most the last `unseen` fraction of each source. That is less than the
    held-out tail if an earlier run in this checkpoint's history trained on part of the tail.
    """
    data = config.data
    evaluated_fraction = min(data.eval_fraction, unseen)
    train, evaluation = {}, {}
    for name, tokens in opened.sets.items():
        _, evaluation[name] = _split(config, opened, tokens, 1.0)
        _require_evaluation_sample(evaluation[name], "it has", "Lower that, or use a longer file.")
    for name, tokens in opened.sources.items():
        train[name], held_out = _split(config, opened, tokens, data.eval_fraction)
        needed = config.train.global_batch_size if name == SINGLE_SOURCE else 1
        _require_training_samples(train[name], needed)
        if evaluated_fraction < data.eval_fraction:
            _, held_out = _split(config, opened, tokens, evaluated_fraction)
        if evaluated_fraction and (config.eval.every or config.eval.at_start is True):
            subject = f"data.eval_fraction={data.eval_fraction} holds out"
            remedy = "Raise the fraction, or set eval.every=0."
            _require_evaluation_sample(held_out, subject, remedy)
            evaluation[name] = held_out
    if data.mask_documents:
        _require_document_boundaries(opened)
    weights = {name: source.weight for name, source in data.sources.items()}
    mixture = Mixture(train, weights or {SINGLE_SOURCE: 1.0})
    every = [*opened.sources.values(), *opened.sets.values()]
    images = common_settings({tokens.source: tokens.images for tokens in every if tokens.images})
    return Corpus(
        mixture,
        evaluation,
        opened.tokenizer,
        opened.tokenizer_fingerprint,
        opened.skipped_files,
        images,
    )


def _split(
    config: RunConfig, opened: OpenedSources, tokens: Tokens, fraction: float
) -> tuple[Samples, Samples]:
    """Return the samples before the last `fraction` of a source, and those in it."""
    seq_length = config.train.seq_length
    _require_data_for_objective(config, tokens)
    if tokens.is_chat:
        offsets, truncate = conversation_offsets(tokens), config.data.too_long == "truncate"
        if config.data.too_long is None:
            _require_conversations_fit(tokens, np.diff(offsets), seq_length)
        count = len(offsets) - 1
        held_out = max(round(count * fraction), 1) if fraction > 0 else 0
        boundary = count - held_out
        return (
            Packs(tokens, offsets[: boundary + 1], seq_length, truncate),
            Packs(tokens, offsets[boundary:], seq_length, truncate),
        )
    mask_documents = config.data.mask_documents
    end_token = opened.end_token if mask_documents and not tokens.has_documents else None
    boundary = len(tokens) - round(len(tokens) * fraction)
    return (
        Windows(tokens, range(boundary), seq_length, mask_documents, end_token),
        Windows(tokens, range(boundary, len(tokens)), seq_length, mask_documents, end_token),
    )


def conversation_offsets(tokens: Tokens) -> np.ndarray:
    """Return where each conversation or pair starts, followed by where the last one ends."""
    return np.append(tokens.starts(0, len(tokens))[:: 2 if tokens.has_pairs else 1], len(tokens))


def _require_data_for_objective(config: RunConfig, tokens: Tokens) -> None:
    if tokens.has_pairs and config.objective.kind != "dpo":
        raise UserError(
            f"{tokens.source} holds preference pairs. Add objective=dpo. To learn the chosen "
            "answers alone, prepare them with --field prompt,chosen."
        )
    if config.objective.kind == "dpo" and not tokens.has_pairs:
        raise UserError(
            f"objective=dpo needs preference pairs, and {tokens.source} has none. Run `meshmoe "
            "prepare` on rows with `chosen` and `rejected`, and use data=tokens."
        )
    if tokens.has_pairs and config.data.too_long == "truncate":
        raise UserError("data.too_long=truncate would cut the rejected answers off. Use drop.")


def _require_document_boundaries(opened: OpenedSources) -> None:
    if opened.end_token is not None:
        return
    unmarked = [tokens for tokens in opened.sources.values() if not tokens.has_documents]
    if len(unmarked) < len(opened.sources):  # beside other sources, a text file is one document
        unmarked = [tokens for tokens in unmarked if not tokens.is_text]
    if unmarked:
        raise UserError(
            f"data.mask_documents=true, but {unmarked[0].source} does not say where its documents "
            "end. Set data.end_token to the id that ends them, or use `meshmoe prepare`."
        )


def _require_conversations_fit(tokens: Tokens, lengths: np.ndarray, seq_length: int) -> None:
    dropped = int((lengths > seq_length).sum())
    if dropped > MAX_DROPPED_FRACTION * len(lengths):
        what = "pairs, with both conversations," if tokens.has_pairs else "conversations"
        truncate = "" if tokens.has_pairs else " or data.too_long=truncate"
        raise UserError(
            f"{tokens.source}: {dropped:,} of {len(lengths):,} {what} are longer than "
            f"train.seq_length={seq_length}, and the longest has {lengths.max():,} tokens. Raise "
            f"the length, or add data.too_long=drop{truncate}."
        )


def _require_training_samples(samples: Samples, count: int) -> None:
    if len(samples) >= count:
        return
    source, length = samples.tokens.source, samples.seq_length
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


def _require_evaluation_sample(samples: Samples, subject: str, remedy: str) -> None:
    if len(samples):
        return
    source, length = samples.tokens.source, samples.seq_length
    if isinstance(samples, Packs):
        raise UserError(
            f"{source} gives nothing to evaluate on: {subject} no conversation that fits "
            f"train.seq_length={length}. Raise that, or set eval.every=0."
        )
    raise UserError(
        f"{source} is too short to evaluate on: {subject} {len(samples.span):,} tokens, and one "
        f"sample of train.seq_length={length} needs {length + 1}. {remedy}"
    )


def resolve_vocabulary(wanted: int | None, corpus: Corpus, revision: str | None = None) -> int:
    """Return the vocabulary size: `wanted`, else the tokenizer's, else the largest id plus one.

    The data's ids are checked against it. `revision` is the hub revision of the tokenizer.
    """
    size = _infer_vocabulary(corpus, revision) if wanted is None else wanted
    for samples in corpus.all_samples():
        if isinstance(samples, Windows) and (samples.end_token or 0) >= size:
            raise UserError(
                f"data.end_token is {samples.end_token}, and the vocabulary has {size} ids, so it "
                "would end no document."
            )
    for tokens in dict.fromkeys(samples.tokens for samples in corpus.all_samples()):
        prepared = tokens.prepared
        if prepared and prepared.vocab_size > size:
            raise UserError(
                f"{tokens.source} was made with the tokenizer {prepared.tokenizer_name}, of "
                f"{prepared.vocab_size} ids, and the model has {size} (model.vocab_size). "
                "Prepare it with the model's tokenizer, or set that to null."
            )
        # A larger source is only checked batch by batch, as it is read.
        if not prepared and tokens.is_scanned:
            require_known_ids(tokens.source, *tokens.id_range(), size)
    return size


def _infer_vocabulary(corpus: Corpus, revision: str | None) -> int:
    if corpus.tokenizer == BYTES:
        return BYTE_VOCABULARY
    if corpus.tokenizer is not None:
        return open_tokenizer(corpus.tokenizer, revision=revision).size
    # Only the training sources count, so that adding an evaluation set never changes the model.
    return 1 + max(_largest_id(samples.tokens) for samples in corpus.train.sources.values())


def _largest_id(tokens: Tokens) -> int:
    if len(tokens) > (MAX_SCANNED_TOKENS if tokens.cache else _MAX_SEARCHED_TOKENS):
        raise UserError(
            f"{tokens.source} has {len(tokens):,} tokens, too many to search for the largest id. "
            "Set data.tokenizer or model.vocab_size."
        )
    if tokens.cache and not tokens.is_scanned:
        logger.info(
            f"note     {tokens.source} is downloaded first, to find its largest id. To start at "
            "once, set data.tokenizer or model.vocab_size."
        )
    _, largest = tokens.id_range()
    if largest >= _MAX_INFERRED_VOCABULARY:
        raise UserError(
            f"{tokens.source} holds the token id {largest}, which is more likely a padding mark "
            "than a token. Take it out, or set model.vocab_size."
        )
    return largest
