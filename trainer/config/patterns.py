"""Patterns that select modules by their fully qualified name, such as `layers.{*}.moe`.

`{*}` is a run of digits, `{2-5}` an inclusive range, `*` anything and `?` one character.
"""

import re
from collections.abc import Iterable, Sequence

from meshmoe.trainer.errors import UserError, listed, nearest

_TOKEN = re.compile(r"\{\*\}|\{(\d+)-(\d+)\}|.", re.DOTALL)
_WILDCARDS = {"{*}": r"\d+", "*": ".*", "?": "."}


def _compile(pattern: str, names: Sequence[str]) -> re.Pattern[str]:
    def translate(token: re.Match[str]) -> str:
        if token[1] is None:
            return _WILDCARDS.get(token[0], re.escape(token[0]))
        # A range becomes the alternation of those numbers in it that occur in the names.
        numbers = {number for name in names for number in re.findall(r"\d+", name)}
        inside = [n for n in numbers if int(token[1]) <= int(n) <= int(token[2])]
        return f"(?:{'|'.join(inside) or '(?!)'})"

    return re.compile(_TOKEN.sub(translate, pattern))


def select(
    key: str, patterns: Sequence[str], names: Iterable[str], what: str = "module"
) -> list[str]:
    """Return the names that any pattern matches, in the order of `names`.

    A pattern that matches nothing is an error, which names the config key `key`.
    """
    names = list(names)
    chosen: set[str] = set()
    for pattern in patterns:
        matched = set(filter(_compile(pattern, names).fullmatch, names))
        if not matched:
            near = nearest(pattern, summarise(names), count=4, cutoff=0)
            raise UserError(
                f"{key}: the pattern '{pattern}' matches no {what}.\n"
                f"A pattern must match a full name. The nearest are: {listed(near) or 'none'}"
            )
        chosen |= matched
    return [name for name in names if name in chosen]


def summarise(names: Iterable[str]) -> list[str]:
    """Return the names with consecutive layer numbers folded, as in `layers.{0-3}.moe`."""
    # For each text before and after the number, the [first, last] of each run of numbers.
    runs: dict[tuple[str, str], list[list[int]]] = {}
    for name in names:
        parts = re.fullmatch(r"(.*?\.)(\d+)(\..*|)", name)
        if parts is None:
            runs[name, ""] = []
            continue
        spans, number = runs.setdefault((parts[1], parts[3]), []), int(parts[2])
        if spans and spans[-1][1] + 1 == number:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    folded = []
    for (head, tail), spans in runs.items():
        numbers = [str(a) if a == b else f"{{{a}-{b}}}" for a, b in spans] or [""]
        folded += [f"{head}{number}{tail}" for number in numbers]
    return folded


def is_within(name: str, outer: Iterable[str]) -> bool:
    """Return whether the dotted `name` is one of `outer`, or is nested in one."""
    return any(name == other or name.startswith(f"{other}.") for other in outer)
