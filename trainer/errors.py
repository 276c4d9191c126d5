"""The exceptions for mistakes that a user can fix, and helpers for writing their messages."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the command, the config or the data, which is shown without a traceback.

    The message should name the key or file, give the numbers, and say how to fix it.
    """


class Unreadable(UserError):
    """Storage has failed to answer. That may be transient, so it never means "absent"."""


class NoEffectError(UserError):
    """A config key is set, but would have no effect on this run.

    A sweep catches this and resets `key` in that job, as the key may matter to its other jobs.
    """

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def unused_parameter(name: str) -> UserError:
    """Return the error for a parameter that the backward pass did not reach."""
    return UserError(
        f"{name} got no gradient. Use it in every pass, or remove it in the constructor, "
        f"as with `del self.{name.rpartition('.')[2]}`."
    )


def nearest(word: str, names: Iterable[str], count: int = 3, cutoff: float = 0.6) -> list[str]:
    """Return the names that are closest in spelling to `word`, for a "Did you mean" hint."""
    return difflib.get_close_matches(word, list(names), n=count, cutoff=cutoff)


def listed(values: Iterable[object]) -> str:
    """Join values with commas."""
    return ", ".join(map(str, values))
