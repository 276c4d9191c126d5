"""The few lines that a run writes at its end, to show what it has learnt."""

import re
from collections.abc import Mapping

from meshmoe.trainer import hub
from meshmoe.trainer.data.tokenizer import BYTE_VOCABULARY, BYTES, Tokenizer
from meshmoe.trainer.display import printable
from meshmoe.trainer.engine.generate import continue_tokens
from meshmoe.trainer.engine.loop import Run

_PROMPT_SEARCH, _PROMPT_TOKENS, _SAMPLE_TOKENS = 8192, 24, 160
# Each token is a whole sharded forward pass, and a short run should not wait long for them.
_MOST_SECONDS, _MOST_SHARE = 5.0, 0.2


def sample_text(run: Run, training_seconds: float, files: Mapping[str, bytes]) -> str:
    """A prompt from the data in brackets, and its continuation. `files` may hold a tokenizer."""
    config, corpus = run.job.config, run.corpus
    name = max(corpus.train.weights, key=lambda name: corpus.train.weights[name])
    samples = corpus.evaluation.get(name, corpus.train.sources[name])
    span = samples.span[:_PROMPT_SEARCH]
    ids = samples.tokens.ids(span.start, span.stop).tolist()
    as_bytes = config.data.tokenizer == BYTES
    # Text starts at a line that begins with a letter, if one is near.
    line = re.search(rb"\n(?=[A-Za-z])", bytes(min(n, 255) for n in ids)) if as_bytes else None
    prompt = ids[line.end() if line else 0 :][:_PROMPT_TOKENS]
    window, vocabulary = min(config.train.seq_length, 64), run.loader.vocabulary
    tokens = continue_tokens(
        run.stepper.model,
        prompt,
        count=_SAMPLE_TOKENS if as_bytes else _PROMPT_TOKENS,
        window=window + -window % config.parallel.sizes.length_multiple,
        vocabulary=BYTE_VOCABULARY if as_bytes else vocabulary,
        seed=config.seed,
        seconds=min(_MOST_SECONDS, _MOST_SHARE * training_seconds),
    )
    if not as_bytes and hub.TOKENIZER not in files:
        return f"[{' '.join(map(str, prompt))}] {' '.join(map(str, tokens))}"
    decode = _from_bytes if as_bytes else Tokenizer(files, str(config.data.tokenizer)).decode
    return printable(f"[{decode(prompt)}]{decode(tokens)}").replace("\n", "\n" + " " * 9)


def _from_bytes(tokens: list[int]) -> str:
    return bytes(n if n < BYTE_VOCABULARY else 0 for n in tokens).decode(errors="replace")
