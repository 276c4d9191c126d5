"""Text to ids and back, with a Hugging Face tokenizer or as bytes."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any

from meshmoe.trainer import hub
from meshmoe.trainer.errors import UserError

BYTES, BYTE_VOCABULARY = "bytes", 256
BYTE_END = 255  # UTF-8 never has this byte, so it can end a document

_KEY = "data.tokenizer"
_USUAL_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], source: str, key: str = _KEY) -> None:
        """`files` are those of a model's folder, by name."""
        import tokenizers

        if hub.TOKENIZER not in files:
            raise UserError(
                f"{key}: {source} has no {hub.TOKENIZER}. {_missing_file(files, source)}"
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

    def extends(self, other: "Tokenizer") -> bool:
        """Return whether each id of the other's means the same here."""
        return other._table.items() <= self._table.items()

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for name in ("special_tokens_map.json", hub.TOKENIZER_CONFIG):
            merged |= {k: v for k, v in _json(self.files, name).items() if v is not None}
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

    @functools.cached_property
    def added_ids(self) -> dict[str, int]:
        """The tokens that are matched whole, special or not."""
        added = self._inner.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.content.strip()}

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

    def encode_prompt(self, text: str) -> list[int]:
        self._inner.encode_special_tokens = False
        return self._inner.encode(text).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)


def _missing_file(files: Mapping[str, bytes], source: str) -> str:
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


def tokenizer_files(name: str, key: str = _KEY, revision: str | None = None) -> dict[str, bytes]:
    """Read a tokenizer's files. Named chat templates move into its settings, which hold a list."""
    if name == BYTES:
        return _byte_files()
    folder = hub.small_files(key, name, revision)
    files = hub.read_files(key, folder, hub.TOKENIZER_FILES)
    paths = sorted(str(path.relative_to(folder)) for path in folder.glob(hub.NAMED_TEMPLATES))
    if named := hub.read_files(key, folder, paths):
        templates = chat_templates(files) | {Path(n).stem: _text(one) for n, one in named.items()}
        return with_chat_templates(files, templates)
    return files


def _text(template: bytes) -> str:
    try:
        return template.decode("utf-8-sig")
    except UnicodeError:
        raise UserError("A chat template of the tokenizer's is not UTF-8 text.") from None


def _json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    with contextlib.suppress(KeyError, ValueError, TypeError, RecursionError):
        return dict(json.loads(files[name]))
    return {}


def chat_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the templates that transformers would use, by name: `default`, `tool_use` and more."""
    if hub.TEMPLATE in files:
        return {"default": _text(files[hub.TEMPLATE])}
    places = (_json(files, name) for name in (hub.TEMPLATE_JSON, hub.TOKENIZER_CONFIG))
    found = next(filter(None, (place.get("chat_template") for place in places)), None)
    if isinstance(found, list):
        return {one["name"]: one["template"] for one in found}
    return {"default": found} if found else {}


def with_chat_templates(files: Mapping[str, bytes], templates: dict[str, str]) -> dict[str, bytes]:
    """Return a tokenizer's files with these templates in one place, and no others."""
    kept = {
        name: one for name, one in files.items() if name not in (hub.TEMPLATE, hub.TEMPLATE_JSON)
    }
    settings = _json(files, hub.TOKENIZER_CONFIG)
    others = {key: value for key, value in settings.items() if key != "chat_template"}
    if set(templates) == {"default"}:
        kept[hub.TEMPLATE] = templates["default"].encode()
    else:
        others["chat_template"] = [{"name": n, "template": one} for n, one in templates.items()]
    if others != settings:
        kept[hub.TOKENIZER_CONFIG] = json.dumps(others, indent=2).encode()
    return kept


def open_tokenizer(name: str, key: str = _KEY, revision: str | None = None) -> Tokenizer:
    return _loaded(tuple(tokenizer_files(name, key, revision).items()), name, key)


@functools.lru_cache(2)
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
