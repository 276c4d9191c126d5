"""The error that a user can mend, and the pieces that its messages share."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Shown once, without a traceback. Name the key or file, the numbers and the remedy."""


def unused_parameter(name: str) -> UserError:
    return UserError(
        f"{name} got no gradient. Use it in every pass, or remove it in the constructor, "
        f"as with `del self.{name.rpartition('.')[2]}`."
    )


def nearest(word: str, names: Iterable[str], count: int = 3, cutoff: float = 0.6) -> list[str]:
    return difflib.get_close_matches(word, list(names), n=count, cutoff=cutoff)


def listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
