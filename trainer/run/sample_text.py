"""Generates the short sample that a run shows at its end, as a glimpse of what it has learnt."""

import re
from collections.abc import Mapping

from meshmoe.trainer import hub
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.tokenizer import BYTE_VOCABULARY, BYTES, Tokenizer
from meshmoe.trainer.display import printable
from meshmoe.trainer.engine.generate import generate_sharded
from meshmoe.trainer.engine.loop import Run

_PROMPT_SEARCH_TOKENS, _PROMPT_TOKENS = 8192, 24
_SAMPLE_TOKENS, _SAMPLE_BYTES = 24, 160
_MAX_WINDOW = 64
# Each token takes a forward pass on all ranks, and a short run should not wait long for them.
_MAX_SECONDS, _MAX_FRACTION_OF_TRAINING = 5.0, 0.2
_INDENT = " " * len("sample   ")


def sample_text(run: Run, training_seconds: float, files: Mapping[str, bytes]) -> str | None:
    """Return a prompt from the data in brackets, followed by the model's continuation.

    All ranks must call it. Tokens are decoded if they are bytes or if `files` holds a tokenizer,
    and are otherwise shown as ids. There is no sample if every source has images.
    """
    config = run.job.config
    as_bytes = config.data.tokenizer == BYTES
    if not (prompt := _choose_prompt(run.corpus, as_bytes)):
        return None
    window = min(config.train.seq_length, _MAX_WINDOW)
    padding = -window % config.parallel.sizes.length_multiple  # so that the layout can shard it
    tokens = generate_sharded(
        run.stepper.model,
        prompt,
        count=_SAMPLE_BYTES if as_bytes else _SAMPLE_TOKENS,
        window=window + padding,
        vocabulary=BYTE_VOCABULARY if as_bytes else run.loader.vocabulary,
        seed=config.seed,
        seconds=min(_MAX_SECONDS, _MAX_FRACTION_OF_TRAINING * training_seconds),
    )
    if not as_bytes and hub.TOKENIZER not in files:
        return f"[{' '.join(map(str, prompt))}] {' '.join(map(str, tokens))}"
    decode = _decode_bytes if as_bytes else Tokenizer(files, str(config.data.tokenizer)).decode
    return printable(f"[{decode(prompt)}]{decode(tokens)}").replace("\n", f"\n{_INDENT}")


def _choose_prompt(corpus: Corpus, as_bytes: bool) -> list[int]:
    """Take the first tokens of the heaviest text source, from its held-out part if it has one."""
    sources, weights = corpus.train.sources, corpus.train.weights
    if not (texts := [name for name in weights if not len(sources[name].image_grids())]):
        return []
    name = max(texts, key=weights.__getitem__)
    samples = corpus.evaluation.get(name, corpus.train.sources[name])
    span = samples.span[:_PROMPT_SEARCH_TOKENS]
    ids = samples.tokens.ids(span.start, span.stop).tolist()
    if as_bytes:  # start at a line that begins with a letter, if one is near
        newline = re.search(rb"\n(?=[A-Za-z])", bytes(min(token, 255) for token in ids))
        if newline:
            ids = ids[newline.end() :]
    return ids[:_PROMPT_TOKENS]


def _decode_bytes(tokens: list[int]) -> str:
    data = bytes(token if token < BYTE_VOCABULARY else 0 for token in tokens)
    return data.decode(errors="replace")
