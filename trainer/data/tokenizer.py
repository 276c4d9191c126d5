"""Text to ids and back, with a Hugging Face tokenizer or as bytes."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainer import hub
from trainer.errors import UserError

BYTES, BYTE_VOCABULARY = "bytes", 256

_KEY = "data.tokenizer"
_PIECE_BYTES, _PIECES_AT_ONCE = 1 << 18, 32
# Between two lines of text, where a tokenizer's own splitting cuts too.
_SEAM = re.compile(rb"[!-~]\n(?=\w)")


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], source: str) -> None:
        """`files` are those of a model's folder, by name."""
        import tokenizers

        if hub.TOKENIZER not in files:
            raise UserError(
                f"{_KEY}: {source} has no {hub.TOKENIZER}. transformers' "
                "AutoTokenizer.save_pretrained writes one."
            )
        try:
            self._inner = tokenizers.Tokenizer.from_str(files[hub.TOKENIZER].decode("utf-8-sig"))
        except Exception as error:  # it raises no narrower kind
            raise UserError(f"{_KEY}: cannot read {source}'s {hub.TOKENIZER}: {error}.") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self.size = max(self._inner.get_vocab().values(), default=-1) + 1

    def encode_corpus(self, text: np.ndarray) -> np.ndarray:
        """UTF-8 bytes -> ids. No special token is added, and text that spells one stays text."""
        self._inner.encode_special_tokens = True
        pieces, ids = list(_pieces(text.data)), []
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            batch = [str(piece, "utf-8") for piece in pieces[first : first + _PIECES_AT_ONCE]]
            encoded = self._inner.encode_batch_fast(batch, add_special_tokens=False)
            ids += [np.array(one.ids, np.int32) for one in encoded]
        return np.concatenate(ids)

    def encode_prompt(self, text: str) -> list[int]:
        self._inner.encode_special_tokens = False
        return self._inner.encode(text).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)


def _pieces(text: memoryview) -> Iterator[memoryview]:
    start = 0
    while start < len(text):
        seam = _SEAM.search(text, start + _PIECE_BYTES)
        yield text[start : (start := seam.end() if seam else len(text))]


def tokenizer_files(name: str) -> dict[str, bytes]:
    if name == BYTES:
        return _byte_files()
    return hub.read_files(_KEY, hub.small_files(_KEY, name), hub.TOKENIZER_FILES)


def open_tokenizer(name: str) -> Tokenizer:
    return Tokenizer(tokenizer_files(name), name)


@functools.cache
def _byte_files() -> dict[str, bytes]:
    """A tokenizer whose ids are the text's UTF-8 bytes, for other tools."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # Its byte-level alphabet spells a visible Latin-1 byte as itself, and the others in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= BYTE_VOCABULARY)
    letters = [chr(n) if chr(n) in alphabet else next(stand_ins) for n in range(BYTE_VOCABULARY)]
    tokenizer: Any = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    texts = {hub.TOKENIZER: tokenizer.to_str(), hub.TOKENIZER_CONFIG: json.dumps(settings)}
    return {name: text.encode() for name, text in texts.items()}
