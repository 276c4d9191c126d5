"""Loads a Hugging Face tokenizer, or the built-in byte tokenizer, and its chat templates.

It uses the `tokenizers` library directly, so transformers is not needed. A tokenizer is held as the
contents of its files, which are copied into prepared corpora, checkpoints and exports.
"""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any

from meshmoe.trainer import hub
from meshmoe.trainer.data.remote import RemotePath
from meshmoe.trainer.errors import UserError

BYTES, BYTE_VOCABULARY = "bytes", 256
BYTE_END = 255  # UTF-8 never has this byte, so it can end a document

_KEY = "data.tokenizer"
_COMMON_END_TOKENS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"

_remote_corpora: dict[str, RemotePath] = {}  # by URL, as each was last opened


class Tokenizer:
    """Encodes and decodes with a `tokenizer.json`, with its truncation and padding off."""

    def __init__(self, files: Mapping[str, bytes], source: str, key: str = _KEY) -> None:
        """`files` are a model folder's, by name. `source` and `key` name it in errors."""
        import tokenizers

        if hub.TOKENIZER not in files:
            raise UserError(
                f"{key}: {source} has no {hub.TOKENIZER}. {_conversion_advice(files, source)}"
            )
        try:
            self._inner = tokenizers.Tokenizer.from_str(files[hub.TOKENIZER].decode("utf-8-sig"))
        except Exception as error:  # `tokenizers` raises plain Exceptions
            raise UserError(f"{key}: cannot read {source}'s {hub.TOKENIZER}: {error}.") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self.files = files
        # Some tokenizers declare a token as special only in their config file.
        self._inner.add_special_tokens(
            [
                tokenizers.AddedToken(text, special=True, normalized=False)
                for text in {*self.special_tokens_map.values()} - {*self.special_ids}
                if self.id_of(text) is not None
            ]
        )
        del self.special_ids  # cached above, and now out of date

    @functools.cached_property
    def _vocab(self) -> dict[str, int]:
        return self._inner.get_vocab()

    @property
    def size(self) -> int:
        """The vocabulary size, with added tokens."""
        return max(self._vocab.values(), default=-1) + 1

    @property
    def fingerprint(self) -> str:
        """A hash of what each id means. Corpora and checkpoints store it, so it cannot change."""
        table = sorted((token_id, token) for token, token_id in self._vocab.items())
        return hashlib.sha256(json.dumps(table).encode()).hexdigest()[:32]

    def extends(self, other: "Tokenizer") -> bool:
        """Return whether every id of `other` means the same token here."""
        return other._vocab.items() <= self._vocab.items()

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """`special_tokens_map.json`, overridden by `tokenizer_config.json`."""
        merged: dict[str, Any] = {}
        for name in ("special_tokens_map.json", hub.TOKENIZER_CONFIG):
            merged |= {k: v for k, v in _read_json(self.files, name).items() if v is not None}
        return merged

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The text of `eos_token`, `bos_token` and the other named tokens."""
        named = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str) and text}

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        """The id of each special token, by its text."""
        added = self._inner.get_added_tokens_decoder().items()
        return {token.content: token_id for token_id, token in added if token.special}

    @functools.cached_property
    def added_ids(self) -> dict[str, int]:
        """The id of each added token, special or not, by its text."""
        added = self._inner.get_added_tokens_decoder().items()
        return {token.content: token_id for token_id, token in added if token.content.strip()}

    @property
    def end_token(self) -> int | None:
        """The id of `eos_token`, or else of a common end-of-text token, if there is one."""
        ends = (
            self.id_of(text)
            for text in (self.special_tokens_map.get("eos_token"), *_COMMON_END_TOKENS)
            if text
        )
        return next((token_id for token_id in ends if token_id is not None), None)

    def prefix_ids(self) -> list[int]:
        """Return the ids that it puts before any text, such as Llama's begin-of-text token."""
        probe = self._inner.encode("a")
        return probe.ids[: [*probe.special_tokens_mask, 0].index(0)]

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Encode plain texts. No special token is added, and text that spells one stays text."""
        self._inner.encode_special_tokens = True
        encoded = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        found = [encoding.ids for encoding in encoded]
        spelling = self._special_in_model
        if spelling is not None:  # split the text inside each, so that the model cannot match it
            for index, text in enumerate(texts):
                if splits := [match.start() + 1 for match in spelling.finditer(text)]:
                    parts = [text[a:b] for a, b in zip([0, *splits], [*splits, None], strict=True)]
                    encoded = self._inner.encode_batch_fast(parts, add_special_tokens=False)
                    found[index] = [token_id for encoding in encoded for token_id in encoding.ids]
        return found

    @functools.cached_property
    def _special_in_model(self) -> re.Pattern[str] | None:
        """A pattern for the special tokens that the model itself emits, as Unigram does."""
        texts = [text for text in self.special_ids if len(text) > 1]
        pairs = zip(texts, self._inner.encode_batch(texts, add_special_tokens=False), strict=True)
        spelt = [
            re.escape(text) for text, encoding in pairs if self.special_ids[text] in encoding.ids
        ]
        return re.compile("|".join(spelt)) if spelt else None

    def encode_with_offsets(
        self, text: str, *, as_text: bool = False
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids, and each token's span of characters.

        Text that spells a special token becomes that token, unless `as_text` is set.
        """
        self._inner.encode_special_tokens = as_text
        encoded = self._inner.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt for generation, with the special tokens that the tokenizer adds."""
        self._inner.encode_special_tokens = False
        return self._inner.encode(text).ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, special tokens included."""
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yield the text of `decode` in pieces, each as soon as its characters are complete."""
        from tokenizers.decoders import DecodeStream

        stream, seen, length = DecodeStream(skip_special_tokens=False), [], 0
        for token_id in ids:
            seen.append(token_id)
            if text := stream.step(self._inner, token_id):
                length += len(text)
                yield text
        yield self.decode(seen)[length:]  # a character that was never completed

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)


def _conversion_advice(files: Mapping[str, bytes], source: str) -> str:
    """Say how to make the `tokenizer.json` that a folder lacks."""
    by_tiktoken = b"tiktoken" in files.get(hub.TOKENIZER_CONFIG, b"").lower()
    if not (by_tiktoken or any(Path(source).glob("*tiktoken*"))):
        return "transformers' AutoTokenizer.save_pretrained writes one."
    folder = source if Path(source).is_dir() else Path(source).name
    code = (
        "import sys, transformers; "
        "from transformers.integrations.tiktoken import convert_tiktoken_to_fast as convert; "
        "tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], "
        "trust_remote_code=True); "
        "convert(getattr(tokenizer, 'model', None) or tokenizer.tokenizer, sys.argv[1])"
    )
    steps = ["pip install transformers tiktoken blobfile", f'python -c "{code}" {quote(folder)}']
    if folder != source:
        steps.insert(
            1, f"hf download {quote(source)} --exclude '*.safetensors' --local-dir {folder}"
        )
    return "\n  ".join(
        [f"It is a tiktoken tokenizer. This runs its own code, and writes one to {folder}:", *steps]
    )


def note_remote_corpus(folder: RemotePath) -> None:
    """Read a corpus's tokenizer through its listing and cache, as a start asks for it often."""
    _remote_corpora[str(folder)] = folder


def tokenizer_files(name: str, key: str = _KEY, revision: str | None = None) -> dict[str, bytes]:
    """Return the contents of a tokenizer's files by name, from a folder, the hub or `bytes`.

    Named chat templates move from their subfolder into `tokenizer_config.json`, as a list.
    """
    if name == BYTES:
        return dict(_byte_files())  # a copy, as callers add to it
    folder: Any = _remote_corpora.get(name) or hub.model_folder(key, name, revision)
    files = hub.read_files(key, folder, hub.TOKENIZER_FILES)
    paths = sorted(f"{path.parent.name}/{path.name}" for path in folder.glob(hub.NAMED_TEMPLATES))
    if named := hub.read_files(key, folder, paths):
        templates = chat_templates(files) | {
            Path(n).stem: _decode_template(data) for n, data in named.items()
        }
        return with_chat_templates(files, templates)
    return files


def _decode_template(template: bytes) -> str:
    try:
        return template.decode("utf-8-sig")
    except UnicodeError:
        raise UserError("A chat template of the tokenizer's is not UTF-8 text.") from None


def _read_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Parse an optional JSON file. One that is missing or malformed counts as empty."""
    with contextlib.suppress(KeyError, ValueError, TypeError, RecursionError):
        return dict(json.loads(files[name]))
    return {}


def chat_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the templates that transformers would use, by name: `default`, `tool_use` and more."""
    if hub.TEMPLATE in files:
        return {"default": _decode_template(files[hub.TEMPLATE])}
    places = (_read_json(files, name) for name in (hub.TEMPLATE_JSON, hub.TOKENIZER_CONFIG))
    found = next(filter(None, (place.get("chat_template") for place in places)), None)
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if found else {}


def with_chat_templates(files: Mapping[str, bytes], templates: dict[str, str]) -> dict[str, bytes]:
    """Return a tokenizer's files with these templates in one place, and no others."""
    kept = {
        name: data for name, data in files.items() if name not in (hub.TEMPLATE, hub.TEMPLATE_JSON)
    }
    settings = _read_json(files, hub.TOKENIZER_CONFIG)
    others = {key: value for key, value in settings.items() if key != "chat_template"}
    if set(templates) == {"default"}:
        kept[hub.TEMPLATE] = templates["default"].encode()
    else:
        others["chat_template"] = [{"name": n, "template": text} for n, text in templates.items()]
    if others != settings:
        kept[hub.TOKENIZER_CONFIG] = json.dumps(others, indent=2).encode()
    return kept


def open_tokenizer(name: str, key: str = _KEY, revision: str | None = None) -> Tokenizer:
    """Load a tokenizer by name. It is parsed again only if its files have changed."""
    return _parse_cached(tuple(tokenizer_files(name, key, revision).items()), name, key)


@functools.lru_cache(2)
def _parse_cached(files: tuple[tuple[str, bytes], ...], name: str, key: str) -> Tokenizer:
    return Tokenizer(dict(files), name, key)


@functools.cache
def _byte_files() -> dict[str, bytes]:
    """Build the files of a tokenizer whose ids are UTF-8 bytes, so that other tools can load it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # The byte-level alphabet spells a printable Latin-1 byte as itself, and maps the others in
    # order to characters from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= BYTE_VOCABULARY)
    letters = [chr(n) if chr(n) in alphabet else next(stand_ins) for n in range(BYTE_VOCABULARY)]
    letters[BYTE_END] = end = _COMMON_END_TOKENS[0]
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
