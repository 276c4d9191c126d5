"""The few lines that a run writes at its end, to show what it has learnt."""

import re

from trainer.data.corpus import BYTE_VOCABULARY, HELD_OUT
from trainer.loop import Run
from trainer.sample import continue_tokens

_PROMPT_SEARCH, _PROMPT_TOKENS, _SAMPLE_TOKENS = 8192, 24, 160
# Each token is a whole sharded forward pass, and a short run should not wait long for them.
_MOST_SECONDS, _MOST_SHARE = 5.0, 0.2


def sample_text(run: Run, training_seconds: float) -> str:
    """A prompt from the data in brackets, and the model's continuation."""
    config, corpus = run.job.config, run.corpus
    ids = corpus.evaluation.get(HELD_OUT, corpus.train).tokens[:_PROMPT_SEARCH].tolist()
    text = config.data.tokenizer == "bytes"
    # Text starts at a line that begins with a letter, if one is near.
    line = re.search(rb"\n(?=[A-Za-z])", bytes(min(n, 255) for n in ids)) if text else None
    prompt = ids[line.end() if line else 0 :][:_PROMPT_TOKENS]
    window = min(config.train.seq_length, 64)
    tokens = continue_tokens(
        run.stepper.model,
        prompt,
        count=_SAMPLE_TOKENS if text else _PROMPT_TOKENS,
        window=window + -window % config.parallel.sizes.length_multiple,
        vocabulary=BYTE_VOCABULARY if text else run.loader.vocabulary,
        seed=config.seed,
        seconds=min(_MOST_SECONDS, _MOST_SHARE * training_seconds),
    )
    if not text:
        return f"[{' '.join(map(str, prompt))}] {' '.join(map(str, tokens))}"
    return f"[{_printable(prompt)}]{_printable(tokens)}".replace("\n", "\n" + " " * 9)


def _printable(tokens: list[int]) -> str:
    """A young model writes control codes, which a terminal would obey."""
    text = bytes(token if token < BYTE_VOCABULARY else 0 for token in tokens).decode(
        errors="replace"
    )
    return "".join(c if c in "\n\t" or (c.isprintable() and c != "\ufffd") else "?" for c in text)
