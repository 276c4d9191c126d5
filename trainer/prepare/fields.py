"""Which of a row's fields hold the text or the conversation."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import UserError, listed
from trainer.prepare.options import BadRow

# In the order of preference. A pair is a prompt and its completion.
_CHATS = ("messages",), ("conversations",), ("conversation",)
_PAIRS = ("prompt", "completion"), ("prompt", "response")
_TWO_TEXTS = ("instruction", "output"), ("question", "answer")  # of which neither is the whole
_TEXTS = "text", "content", "document", "body"
BESIDE_A_CHAT = "tools", "system"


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
    for names in (*_CHATS, *_PAIRS):
        if all(map(column, names)) and (len(names) > 1 or any(map(_is_chat, column(names[0])))):
            return Fields(names, chat=True)
    strings = {name: [v for v in column(name) if _is_words(v)] for name in every}
    prose = [n for n, found in strings.items() if 2 * sum(" " in v for v in found) > len(rows)]
    usual = [name for name in _TEXTS if column(name)]
    if any(all(map(column, pair)) for pair in _TWO_TEXTS):
        prose = every
    for fitting in (usual[:1] * ("text" in usual), usual, prose, [n for n in every if strings[n]]):
        if len(fitting) == 1:
            return Fields((fitting[0],), chat=False)
        if fitting:
            break
    raise UserError(
        f"{path} has the fields {listed(every)}, and it is not clear which is the text. Name it "
        "with --field NAME, or a prompt and its answer with --field NAME,NAME."
    )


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
