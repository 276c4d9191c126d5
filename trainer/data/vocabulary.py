"""The model's vocabulary, from the data where the config leaves it open."""

from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.samples import Windows
from meshmoe.trainer.data.tokenizer import BYTE_VOCABULARY, BYTES, open_tokenizer
from meshmoe.trainer.data.tokens import LARGEST_SCAN, Tokens, require_known_ids
from meshmoe.trainer.errors import UserError

_LARGEST_VOCABULARY = 1 << 22  # that is taken from the data unasked
_LARGEST_SEARCH = 1 << 34  # for the largest id


def resolve_vocabulary(wanted: int | None, corpus: Corpus, revision: str | None = None) -> int:
    """Checked against the data's ids. `revision` is that of the corpus's tokenizer."""
    every = list(dict.fromkeys(samples.tokens for samples in corpus.all_samples()))
    size = wanted
    if size is None and (tokenizer := corpus.tokenizer) is not None:
        as_bytes = tokenizer == BYTES
        size = BYTE_VOCABULARY if as_bytes else open_tokenizer(tokenizer, revision=revision).size
    if size is None:
        # From the training data alone: evaluating or not must not change the model.
        size = 1 + max(_largest_id(samples.tokens) for samples in corpus.train.sources.values())
    for samples in corpus.all_samples():
        if isinstance(samples, Windows) and (samples.end_token or 0) >= size:
            raise UserError(
                f"data.end_token is {samples.end_token}, and the vocabulary has {size} ids, so it "
                "would end no document."
            )
    for tokens in every:
        if tokens.maker and tokens.maker.vocabulary > size:
            raise UserError(
                f"{tokens.source} was made with the tokenizer {tokens.maker.name}, of "
                f"{tokens.maker.vocabulary} ids, and the model has {size} (model.vocab_size). "
                "Prepare it with the model's tokenizer, or set that to null."
            )
        if not tokens.maker and len(tokens) <= LARGEST_SCAN:  # else each batch is checked
            require_known_ids(tokens.source, *tokens.extremes(), size)
    return size


def _largest_id(tokens: Tokens) -> int:
    if len(tokens) > _LARGEST_SEARCH:
        raise UserError(
            f"{tokens.source} has {len(tokens):,} tokens, too many to search for the largest id. "
            "Set data.tokenizer or model.vocab_size."
        )
    if (largest := tokens.extremes()[1]) >= _LARGEST_VOCABULARY:
        raise UserError(
            f"{tokens.source} holds the token id {largest}, which is more likely a padding mark "
            "than a token. Take it out, or set model.vocab_size."
        )
    return largest
