"""Chooses which of a row's fields hold the text or the conversation, and reads them.

Without `--field`, the choice is a guess from the names and values in a file's first rows. A wrong
guess would drop data in silence, so an ambiguous file is refused, and each later row is checked for
prose in a field that is not read.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshmoe.trainer.data.prepare.options import BadRow
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.stores import Location

# In the order of preference. A pair is a prompt and its completion.
_CHATS = ("messages",), ("conversations",), ("conversation",)
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)
_PREFERENCES = ("chosen", "rejected"), ("chosen_response", "rejected_response")
_TEXTS = "text", "content", "document", "body"
# A row with one of these has two parts, so no single field is its text.
_ANSWERS = "output", "response", "answer", "answers", "completion", "solution", "target"
CONTEXTS = "input", "context"  # they follow an instruction
_PROMPTS = "prompt", "instruction", "question", "input", "messages", "conversations", "conversation"
# These hold content rather than metadata, even if it does not look like prose.
_CONTENT_NAMES = re.compile(
    rf"({'|'.join([*_ANSWERS, *CONTEXTS, *_PROMPTS[:3]])}|reasoning|rationale|explanation|code)s?"
)
_LABEL = "label"  # in preference data, false for a bad answer
# The optional fields of a conversation.
_CHAT_EXTRAS = (
    *("tools", "functions", "system", "system_prompt", "history"),
    *("chat_template_kwargs", "documents", "reasoning_effort"),
)
# A conversation's images are in the first of these that is not empty.
IMAGE_FIELDS = "images", "image", "image_paths", "image_path", "image_urls", "image_url", "img"
VIDEO_FIELDS = "videos", "video", "video_path", "video_url"

_WORD = r"[^\W\d_][\w'\u2019-]*"
# Four words, two that end a sentence, two lines, or a run of a script that has no spaces.
_PROSE = re.compile(
    rf"(?:(?<!\S){_WORD}[,;:]?\s+(?:\S+\s+){{0,2}}?){{3}}{_WORD}"
    rf"|(?<!\S){_WORD},? {_WORD}[.!?](?!\S)"
    r"|\S\S[ \t]*\n\s*\S\S|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{10}"
)
_SEARCHED_CHARACTERS = 2000  # characters of a value


class TypedNumber(str):
    """A JSON number in a row of text, kept as it was typed."""


class TypedFloat(float):
    """A JSON decimal in a conversation: a float to the template, and `typed` as a message."""

    typed: str

    def __init__(self, typed: str) -> None:
        self.typed = typed


class Fields(NamedTuple):
    """The fields to read from each row of a file."""

    names: tuple[str, ...]  # one field, or a prompt and its completion. Empty: the row itself
    chat: bool
    guessed: bool = False  # then each row is checked for prose in other fields
    is_preference: bool = False  # the names are any prompt, the chosen answer and the rejected one
    image_names: tuple[str, ...] = ()  # the fields that may list a conversation's images

    @property
    def takes_context(self) -> bool:
        """Whether an `input` or a `context` belongs to the prompt."""
        if len(self.names) != (3 if self.is_preference else 2):
            return False
        prompt = _normalise(self.names[0])
        return prompt == "instruction" or (self.guessed and prompt not in CONTEXTS)

    @property
    def columns(self) -> list[str]:
        """The normalised names of all the top-level fields that are read."""
        names = [*self.names, *(name.partition(".")[0] for name in self.names)]
        if self.chat:
            names += *_CHAT_EXTRAS, _LABEL
        if self.image_names:
            names += *self.image_names, *VIDEO_FIELDS
        if self.takes_context:
            names += CONTEXTS
        return list(map(_normalise, names))


def parse_json(text: str, *, chat: bool) -> Any:
    """Parse a row or a cell. Numbers keep their spelling, so that `1.50` stays `1.50`."""
    try:
        return (_CHAT_JSON if chat else _TEXT_JSON).decode(text)
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadRow(f"is not valid JSON: {why}") from None
    except (ValueError, RecursionError):
        raise BadRow("is JSON that is too deep, or has a number that is too long") from None


_CHAT_JSON = json.JSONDecoder(strict=False, parse_float=TypedFloat)
_TEXT_JSON = json.JSONDecoder(strict=False, parse_int=TypedNumber, parse_float=TypedNumber)


def _normalise(name: str) -> str:
    return name.strip().casefold()


def is_wanted(name: str, field: str | None) -> bool:
    """Return whether a column is named by `--field`, or without that, has a common name."""
    if field:
        return _normalise(name) in map(_normalise, [field, *field.split(",")])
    return _normalise(name) in itertools.chain(_TEXTS, *_CHATS, *_PAIRS, *_PREFERENCES)


def find_field(row: Mapping[str, Any], name: str) -> Any:
    """Return a field's value, or raise KeyError. Case is ignored, and `a.b` looks inside `a`."""
    if name in row:
        return row[name]
    matches = [key for key in row if _normalise(key) == _normalise(name)]
    if len(matches) > 1:
        raise BadRow(f"has both '{matches[0]}' and '{matches[1]}'. Name one with --field")
    if matches:
        return row[matches[0]]
    outer, dot, inner = name.partition(".")
    if dot and isinstance(nested := find_field(row, outer), dict):
        return find_field(nested, inner)
    raise KeyError(name)


def field_values(row: Any, fields: Fields) -> list[Any]:
    """Return the value of each chosen field, or the row itself if it has no fields."""
    if isinstance(row, dict) != bool(fields.names):
        raise BadRow("is not an object" if fields.names else "is an object, unlike the first rows")
    try:
        return [find_field(row, name) for name in fields.names] or [row]
    except KeyError as error:
        raise BadRow(f"has no '{error.args[0]}', only {listed(row) or 'an empty object'}") from None


def choose_fields(path: Location, sample: Sequence[Any], field: str | None) -> Fields:
    """Choose the fields from `--field`, or guess them from `sample`, a file's first rows."""
    rows = [row for row in sample if isinstance(row, dict)]
    if not rows:
        if field is not None and sample:
            raise UserError(f"{path} has no field '{field}': its rows are not objects.")
        return Fields((), any(map(_is_chat, sample)))

    def column(name: str) -> list[Any]:
        found = []
        for row in rows:
            try:
                found.append(find_field(row, name))
            except KeyError:
                continue
            except BadRow as error:
                raise UserError(f"{path} {error}.") from None
        return found

    all_names = list(dict.fromkeys(name for row in rows for name in row))
    if len(sample) == 1 and (inner := _wrapped_rows_key(rows[0], field)):
        raise UserError(
            f"{path} is one object, with rows inside '{inner}'. Save those as an array, or as JSON "
            f"Lines: jq -c '.{inner}[]' does."
        )
    if field is not None:
        names = (field,) if column(field) else tuple(field.split(",", 2))
        if missing := [name for name in names if not column(name)]:
            raise UserError(f"{path} has no field '{missing[0]}', only {listed(all_names)}.")
        is_preference = len(names) == 3 or tuple(map(_normalise, names)) in _PREFERENCES
        is_chat = len(names) > 1 or any(map(_is_chat, column(names[0])))
        return Fields(names, is_chat, is_preference=is_preference)
    for names in _PREFERENCES:
        if all(map(column, names)):
            prompts = [name for name in _PROMPTS if column(name)]
            return Fields((*prompts[:1], *names), chat=True, guessed=True, is_preference=True)
    for names in (*_CHATS, *_PAIRS):
        if all(map(column, names)) and (len(names) > 1 or any(map(_is_chat, column(names[0])))):
            return Fields(names, chat=True, guessed=True)
    candidates = _text_candidates(all_names, column, len(rows))
    if len(candidates) == 1:
        return Fields((candidates[0],), chat=False, guessed=True)
    raise UserError(
        f"{path} has the fields {listed(all_names)}, and it is not clear which is the text. "
        "Name it with --field NAME, or a prompt and its answer with --field NAME,NAME."
    )


def _text_candidates(names: list[str], column: Callable[[str], list[Any]], rows: int) -> list[str]:
    """Return the fields that could be the text, by the first rule that finds any."""
    if column("text"):
        return ["text"]
    strings = {name: list(filter(_has_letters, column(name))) for name in names}
    answers = [name for name in _ANSWERS if any(value not in (None, "") for value in column(name))]
    if answers and any(strings[name] for name in names if _normalise(name) != answers[0]):
        return names  # a question with its answer, under names that we do not know as a pair
    common = [name for name in _TEXTS if column(name)]
    prose = [name for name in names if 2 * sum(" " in text for text in strings[name]) > rows]
    return common or prose or [name for name in names if strings[name]]


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value, except the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)


def map_strings(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    """Return a copy of a JSON value with each string changed, and with `keys`, each key too."""
    if isinstance(value, dict):
        return {
            change(key) if keys else key: map_strings(inner, change, keys=keys)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [map_strings(inner, change, keys=keys) for inner in value]
    return change(value) if isinstance(value, str) else value


def text_size(value: Any) -> int:
    """Return the total length of the strings and the bytes in a JSON value."""
    if isinstance(value, dict | list):
        return sum(map(text_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 0


def literal_pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these literal texts, preferring the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def is_prose(text: str) -> bool:
    """Return whether a string looks like natural language rather than an id, a URL or a tag."""
    return bool(_PROSE.search(text, 0, _SEARCHED_CHARACTERS))


def has_false_label(row: Mapping[str, Any]) -> bool:
    """Return whether the row has a false `label`, as KTO's preference data does."""
    labels = (value for name, value in row.items() if _normalise(name) == _LABEL)
    return any(str(value).lower() in ("false", "0") for value in labels)


def unread_prose(row: Mapping[str, Any], fields: Fields) -> str | None:
    """Return a field whose prose would be lost. One that repeats what is read loses nothing."""
    columns = fields.columns
    for name, value in row.items():
        if _normalise(name) in columns:
            continue
        for text in strings_in(value):
            if not (
                is_prose(text) or (text.strip() and _CONTENT_NAMES.fullmatch(_normalise(name)))
            ):
                continue
            read = strings_in([inner for key, inner in row.items() if _normalise(key) in columns])
            if any(text.strip() in other for other in read):
                continue
            if _normalise(name) == "text" and fields.chat and _is_formatted(text, row, fields):
                continue
            return name
    return None


def _is_formatted(text: str, row: Mapping[str, Any], fields: Fields) -> bool:
    """Return whether `text` is just the row's conversation in some template, as in Alpaca."""
    contents = field_values(row, fields)
    if isinstance(contents[0], list):
        contents = [
            turn.get("content", turn.get("value")) for turn in contents[0] if isinstance(turn, dict)
        ]
    return all(content.strip() in text for content in strings_in(contents))


def _wrapped_rows_key(row: Mapping[str, Any], field: str | None) -> str | None:
    """Return the key of a list of rows, if the object only wraps such a list."""
    if any(is_wanted(name, field) and not _are_rows(value) for name, value in row.items()):
        return None
    asked = _normalise(field.partition(".")[0]) if field else None
    return next(
        (k for k, v in row.items() if _are_rows(v) and asked in (None, _normalise(k))), None
    )


def _are_rows(value: Any) -> bool:
    has_objects = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    return has_objects and not _is_chat(value)


def _has_letters(value: Any) -> bool:
    return type(value) is str and any(letter.isalpha() for letter in value)


def _is_chat(value: Any) -> bool:
    """Return whether a value is a list of messages, or a table cell that holds one as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        return '"role"' in value or '"from"' in value
    objects = (item for item in value if isinstance(item, dict)) if isinstance(value, list) else ()
    return any({"role", "from"} & {*map(_normalise, item)} for item in objects)
