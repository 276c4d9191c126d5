"""Text to ids and back, with a Hugging Face tokenizer or as bytes."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainer import hub
from trainer.errors import UserError

BYTES, BYTE_VOCABULARY = "bytes", 256
BYTE_END = 255  # UTF-8 never has this byte, so it can end a document

_KEY = "data.tokenizer"
_PIECE_BYTES, _PIECES_AT_ONCE = 1 << 18, 32
# Between two lines of text, where a tokenizer's own splitting cuts too.
_SEAM = re.compile(rb"[!-~]\n(?=\w)")
_USUAL_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], source: str, key: str = _KEY) -> None:
        """`files` are those of a model's folder, by name."""
        import tokenizers

        if hub.TOKENIZER not in files:
            raise UserError(
                f"{key}: {source} has no {hub.TOKENIZER}. transformers' "
                "AutoTokenizer.save_pretrained writes one."
            )
        try:
            self._inner = tokenizers.Tokenizer.from_str(files[hub.TOKENIZER].decode("utf-8-sig"))
        except Exception as error:  # it raises no narrower kind
            raise UserError(f"{key}: cannot read {source}'s {hub.TOKENIZER}: {error}.") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self.files = files
        # Some files leave it to their settings to say that a token is special.
        self._inner.add_special_tokens(
            [
                tokenizers.AddedToken(text, special=True, normalized=False)
                for text in {*self.marks.values()} - {*self.special_ids}
                if self.id_of(text) is not None
            ]
        )
        del self.special_ids

    @functools.cached_property
    def _table(self) -> dict[str, int]:
        return self._inner.get_vocab()

    @property
    def size(self) -> int:
        return max(self._table.values(), default=-1) + 1

    @property
    def fingerprint(self) -> str:
        """Of what each id means. Prepared data and checkpoints hold it, so it cannot change."""
        table = sorted((number, token) for token, number in self._table.items())
        return hashlib.sha256(json.dumps(table).encode()).hexdigest()[:32]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for name in ("special_tokens_map.json", hub.TOKENIZER_CONFIG):
            with contextlib.suppress(KeyError, ValueError, AttributeError):
                merged |= {k: v for k, v in json.loads(self.files[name]).items() if v is not None}
        return merged

    @property
    def marks(self) -> dict[str, str]:
        """`eos_token` and its like, as text."""
        named = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str) and text}

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        added = self._inner.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.special}

    @property
    def end_token(self) -> int | None:
        ends = (self.id_of(text) for text in (self.marks.get("eos_token"), *_USUAL_ENDS) if text)
        return next((number for number in ends if number is not None), None)

    def opening(self) -> list[int]:
        """What it puts before any text, such as Llama's begin-of-text token."""
        probe = self._inner.encode("a")
        return probe.ids[: [*probe.special_tokens_mask, 0].index(0)]

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """No special token is added, and text that spells one stays text."""
        self._inner.encode_special_tokens = True
        encoded = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        found = [one.ids for one in encoded]
        if (spelling := self._in_the_model) is not None:
            for index, text in enumerate(texts):
                if cuts := [match.start() + 1 for match in spelling.finditer(text)]:
                    parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
                    encoded = self._inner.encode_batch_fast(parts, add_special_tokens=False)
                    found[index] = [number for one in encoded for number in one.ids]
        return found

    @functools.cached_property
    def _in_the_model(self) -> re.Pattern[str] | None:
        """Special tokens that even plain text would come out as, as with Unigram."""
        texts = [text for text in self.special_ids if len(text) > 1]
        pairs = zip(texts, self._inner.encode_batch(texts, add_special_tokens=False), strict=True)
        spelt = [re.escape(text) for text, one in pairs if self.special_ids[text] in one.ids]
        return re.compile("|".join(spelt)) if spelt else None

    def encode_marked(
        self, text: str, *, as_text: bool = False
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Also returns each token's characters. Special tokens count as such, unless `as_text`."""
        self._inner.encode_special_tokens = as_text
        encoded = self._inner.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

    def encode_files(self, texts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each one's UTF-8 bytes -> its ids."""
        pieces = [(n, piece) for n, text in enumerate(texts) for piece in _pieces(text.data)]
        found: list[list[np.ndarray]] = [[] for _ in texts]
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            batch = pieces[first : first + _PIECES_AT_ONCE]
            encoded = self.encode_texts([str(piece, "utf-8") for _, piece in batch])
            for (n, _), ids in zip(batch, encoded, strict=True):
                found[n].append(np.array(ids, np.int32))
        return [np.concatenate(parts) for parts in found]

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


def tokenizer_files(name: str, key: str = _KEY, revision: str | None = None) -> dict[str, bytes]:
    if name == BYTES:
        return _byte_files()
    return hub.read_files(key, hub.small_files(key, name, revision), hub.TOKENIZER_FILES)


def open_tokenizer(name: str, key: str = _KEY, revision: str | None = None) -> Tokenizer:
    return _loaded(tuple(tokenizer_files(name, key, revision).items()), name, key)


@functools.lru_cache(1)
def _loaded(files: tuple[tuple[str, bytes], ...], name: str, key: str) -> Tokenizer:
    return Tokenizer(dict(files), name, key)


@functools.cache
def _byte_files() -> dict[str, bytes]:
    """A tokenizer whose ids are the text's UTF-8 bytes, for other tools."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # Its byte-level alphabet spells a visible Latin-1 byte as itself, and the others in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= BYTE_VOCABULARY)
    letters = [chr(n) if chr(n) in alphabet else next(stand_ins) for n in range(BYTE_VOCABULARY)]
    letters[BYTE_END] = end = _USUAL_ENDS[0]
    tokenizer: Any = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.add_special_tokens([end])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "eos_token": end,
    }
    texts = {hub.TOKENIZER: tokenizer.to_str(), hub.TOKENIZER_CONFIG: json.dumps(settings)}
    return {name: text.encode() for name, text in texts.items()}
