"""The error that a user can mend, and the pieces that its messages share."""

import difflib
import re
from collections.abc import Iterable


class UserError(Exception):
    """Shown once, without a traceback. Name the key or file, the numbers and the remedy."""


class IdleKey(UserError):
    """A key that would do nothing. A sweep resets it in the jobs where that is so."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def unused_parameter(name: str) -> UserError:
    return UserError(
        f"{name} got no gradient. Use it in every pass, or remove it in the constructor, "
        f"as with `del self.{name.rpartition('.')[2]}`."
    )


def nearest(word: str, names: Iterable[str], count: int = 3, cutoff: float = 0.6) -> list[str]:
    return difflib.get_close_matches(word, list(names), n=count, cutoff=cutoff)


def listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def require_local(key: str, path: str) -> str:
    """Return `path`, or refuse a URL, which the file system would take for a folder `s3:`."""
    if re.match(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*://", path):
        raise UserError(
            f"{key}: {path} is a URL, and meshmoe takes only paths here. Mount that storage, or "
            "copy to or from a local folder."
        )
    return path
