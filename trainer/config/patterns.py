"""Patterns that choose modules by their whole dotted name.

`{*}` is a run of digits, `{2-5}` an inclusive range, `*` anything and `?` one character.
"""

import re
from collections.abc import Iterable, Sequence

from meshmoe.trainer.errors import UserError, listed, nearest

_PIECE = re.compile(r"\{\*\}|\{(\d+)-(\d+)\}|.", re.DOTALL)
_WILDCARDS = {"{*}": r"\d+", "*": ".*", "?": "."}


def _compile(pattern: str, names: Sequence[str]) -> re.Pattern[str]:
    def translate(piece: re.Match[str]) -> str:
        if piece[1] is None:
            return _WILDCARDS.get(piece[0], re.escape(piece[0]))
        numbers = {number for name in names for number in re.findall(r"\d+", name)}
        inside = [n for n in numbers if int(piece[1]) <= int(n) <= int(piece[2])]
        return f"(?:{'|'.join(inside) or '(?!)'})"

    return re.compile(_PIECE.sub(translate, pattern))


def select(
    key: str, patterns: Sequence[str], names: Iterable[str], what: str = "module"
) -> list[str]:
    """The names that any pattern matches, in their own order. Each pattern must match one."""
    names = list(names)
    chosen: set[str] = set()
    for pattern in patterns:
        matched = set(filter(_compile(pattern, names).fullmatch, names))
        if not matched:
            near = nearest(pattern, summarise(names), count=4, cutoff=0)
            raise UserError(
                f"{key}: the pattern '{pattern}' matches no {what}.\n"
                f"A pattern must match a whole name. The nearest are: {listed(near) or 'none'}"
            )
        chosen |= matched
    return [name for name in names if name in chosen]


def summarise(names: Iterable[str]) -> list[str]:
    """The same names, with runs of layer numbers folded: `layers.{0-3}.moe`."""
    runs: dict[tuple[str, str], list[list[int]]] = {}
    for name in names:
        if (parts := re.fullmatch(r"(.*?\.)(\d+)(\..*|)", name)) is None:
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
    """Whether `name` is one of `outer`, or lies inside one."""
    return any(name == other or name.startswith(f"{other}.") for other in outer)
