"""Which of a row's fields hold the text or the conversation."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshmoe.trainer.data.prepare.options import BadRow
from meshmoe.trainer.errors import UserError, listed

# In the order of preference. A pair is a prompt and its completion.
_CHATS = ("messages",), ("conversations",), ("conversation",)
_PAIRS = (
    *(("prompt", "completion"), ("prompt", "response")),
    *(("instruction", "output"), ("instruction", "response")),
)
_TEXTS = "text", "content", "document", "body"
# Beside one of these, no other field is the row's whole text, however short their values are.
_ANSWERS = "output", "response", "answer", "answers", "completion", "solution", "target"
CONTEXTS = "input", "context"  # they follow an instruction
_PROMPTS = "prompt", "instruction", "question", "input", "messages", "conversations", "conversation"
# Whatever these hold is a part of the row, prose or not.
_PARTS = re.compile(
    rf"({'|'.join([*_ANSWERS, *CONTEXTS, *_PROMPTS[:3]])}|reasoning|rationale|explanation|code)s?"
)
_LABEL = "label"  # false for an answer that is not to be learnt
BESIDE_A_CHAT = (
    *("tools", "functions", "system", "system_prompt", "history"),
    *("chat_template_kwargs", "documents", "reasoning_effort"),
)

_WORD = r"[^\W\d_][\w'\u2019-]*"
# Four words, two that end a sentence, two lines, or a run of a script that has no spaces.
_PROSE = re.compile(
    rf"(?:(?<!\S){_WORD}[,;:]?\s+(?:\S+\s+){{0,2}}?){{3}}{_WORD}"
    rf"|(?<!\S){_WORD},? {_WORD}[.!?](?!\S)"
    r"|\S\S[ \t]*\n\s*\S\S|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{10}"
)
_PROSE_SEARCHED = 2000  # characters of a value


class Number(str):
    """A JSON number, as it was typed."""


class Decimal(float):
    """In a conversation: a number to a template, and `typed` where it is a message."""

    typed: str

    def __init__(self, typed: str) -> None:
        self.typed = typed


class Fields(NamedTuple):
    names: tuple[str, ...]  # none: the row itself is the value
    chat: bool
    guessed: bool = False  # so each row must hold no prose elsewhere

    @property
    def takes_context(self) -> bool:
        """Whether an `input` or a `context` belongs to the prompt."""
        return len(self.names) == 2 and (self.guessed or _plain(self.names[0]) == "instruction")

    @property
    def read(self) -> list[str]:
        """The names of all top-level fields that are read, in lower case."""
        names = [*self.names, *(name.partition(".")[0] for name in self.names)]
        if self.chat:
            names += *BESIDE_A_CHAT, _LABEL
        if self.takes_context:
            names += CONTEXTS
        return list(map(_plain, names))


def parse_json(text: str, *, chat: bool) -> Any:
    try:
        return (_CHAT_JSON if chat else _TEXT_JSON).decode(text)
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadRow(f"is not valid JSON: {why}") from None
    except (ValueError, RecursionError):
        raise BadRow("is JSON that is too deep, or has a number that is too long") from None


_CHAT_JSON = json.JSONDecoder(strict=False, parse_float=Decimal)
_TEXT_JSON = json.JSONDecoder(strict=False, parse_int=Number, parse_float=Number)


def _plain(name: str) -> str:
    return name.strip().casefold()


def is_wanted(name: str, field: str | None) -> bool:
    usual = [*_TEXTS, *(one for names in (*_CHATS, *_PAIRS) for one in names)]
    return _plain(name) in (map(_plain, [field, *field.split(",")]) if field else usual)


def find(row: Mapping[str, Any], name: str) -> Any:
    """Raises KeyError. Letter case is no matter, and a dot leads into an object."""
    if name in row:
        return row[name]
    alike = [key for key in row if _plain(key) == _plain(name)]
    if len(alike) > 1:
        raise BadRow(f"has both '{alike[0]}' and '{alike[1]}'. Name one with --field")
    outer, dot, inner = name.partition(".")
    if not alike and dot and isinstance(within := find(row, outer), dict):
        return find(within, inner)
    return row[alike[0] if alike else name]


def values(row: Any, fields: Fields) -> list[Any]:
    if isinstance(row, dict) != bool(fields.names):
        raise BadRow("is not an object" if fields.names else "is an object, unlike the first rows")
    try:
        return [find(row, name) for name in fields.names] or [row]
    except KeyError as error:
        raise BadRow(f"has no '{error.args[0]}', only {listed(row) or 'an empty object'}") from None


def choose_fields(path: Path, sample: Sequence[Any], field: str | None) -> Fields:
    """`sample` holds a file's first rows."""
    rows = [row for row in sample if isinstance(row, dict)]
    if not rows:
        if field is not None and sample:
            raise UserError(f"{path} has no field '{field}': its rows are not objects.")
        return Fields((), any(map(_is_chat, sample)))

    def column(name: str) -> list[Any]:
        found = []
        for row in rows:
            try:
                found.append(find(row, name))
            except KeyError:
                continue
            except BadRow as error:
                raise UserError(f"{path} {error}.") from None
        return found

    every = list(dict.fromkeys(name for row in rows for name in row))
    if len(sample) == 1 and (inner := _holder_of_rows(rows[0], field)):
        raise UserError(
            f"{path} is one object, with rows inside '{inner}'. Save those as an array, or as JSON "
            f"Lines: jq -c '.{inner}[]' does."
        )
    if field is not None:
        names = (field,) if column(field) else tuple(field.split(",", 1))
        if missing := [name for name in names if not column(name)]:
            raise UserError(f"{path} has no field '{missing[0]}', only {listed(every)}.")
        return Fields(names, len(names) > 1 or any(map(_is_chat, column(names[0]))))
    _refuse_preferences(path, column)
    for names in (*_CHATS, *_PAIRS):
        if all(map(column, names)) and (len(names) > 1 or any(map(_is_chat, column(names[0])))):
            return Fields(names, chat=True, guessed=True)
    strings = {name: [v for v in column(name) if _is_words(v)] for name in every}
    prose = [n for n, found in strings.items() if 2 * sum(" " in v for v in found) > len(rows)]
    usual = [name for name in _TEXTS if column(name)]
    answers = [name for name in _ANSWERS if any(one not in (None, "") for one in column(name))]
    if (
        "text" not in usual
        and any(strings[name] for name in every if _plain(name) not in answers[:1])
        and answers
    ):
        usual, prose = [], every
    for fitting in (usual[:1] * ("text" in usual), usual, prose, [n for n in every if strings[n]]):
        if len(fitting) == 1:
            return Fields((fitting[0],), chat=False, guessed=True)
        if fitting:
            break
    raise UserError(
        f"{path} has the fields {listed(every)}, and it is not clear which is the text. Name it "
        "with --field NAME, or a prompt and its answer with --field NAME,NAME."
    )


def _refuse_preferences(path: Path, column: Callable[[str], list[Any]]) -> None:
    for good, bad in (("chosen", "rejected"), ("chosen_response", "rejected_response")):
        if column(good) and column(bad):
            prompts = (name for name in _PROMPTS if column(name))
            field = ",".join([*list(prompts)[:1], good])
            raise UserError(
                f"{path} holds preference rows ('{good}' and '{bad}'), and meshmoe has no "
                f"preference training yet. To learn the chosen answers alone, add --field {field}."
            )


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


def one_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of these literal texts. The longest wins."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(text, 0, _PROSE_SEARCHED))


def is_marked_bad(row: Mapping[str, Any]) -> bool:
    labels = (value for name, value in row.items() if _plain(name) == _LABEL)
    return any(str(value).lower() in ("false", "0") for value in labels)


def unread_prose(row: Mapping[str, Any], fields: Fields) -> str | None:
    """Return a field whose prose would be lost. One that repeats what is read loses nothing."""
    read = fields.read
    for name, value in row.items():
        if _plain(name) in read:
            continue
        for text in texts_in(value):
            if is_prose(text) or (text.strip() and _PARTS.fullmatch(_plain(name))):
                kept = [*texts_in([one for key, one in row.items() if _plain(key) in read])]
                if not any(text.strip() in one for one in kept) and not (
                    _plain(name) == "text" and fields.chat and _is_formatted(text, row, fields)
                ):
                    return name
    return None


def _is_formatted(text: str, row: Mapping[str, Any], fields: Fields) -> bool:
    """Return whether `text` is the same conversation in some template, as Alpaca's is."""
    said = values(row, fields)
    if isinstance(said[0], list):
        said = [one.get("content", one.get("value")) for one in said[0] if isinstance(one, dict)]
    return all(one.strip() in text for one in texts_in(said))


def _holder_of_rows(row: Mapping[str, Any], field: str | None) -> str | None:
    """The key of a list of objects, in a row that has no text of its own."""
    if any(is_wanted(name, field) and not _are_rows(value) for name, value in row.items()):
        return None
    asked = _plain(field.partition(".")[0]) if field else None
    return next((k for k, v in row.items() if _are_rows(v) and asked in (None, _plain(k))), None)


def _are_rows(value: Any) -> bool:
    filled = isinstance(value, list) and any(isinstance(one, dict) for one in value)
    return filled and not _is_chat(value)


def _is_words(value: Any) -> bool:
    return type(value) is str and any(letter.isalpha() for letter in value)


def _is_chat(value: Any) -> bool:
    """A table's cell holds one as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        return '"role"' in value or '"from"' in value
    objects = (one for one in value if isinstance(one, dict)) if isinstance(value, list) else ()
    return any({"role", "from"} & {*map(_plain, one)} for one in objects)
