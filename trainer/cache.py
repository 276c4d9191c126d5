"""The location of meshmoe's on-disk cache. Everything in it can be deleted and rebuilt."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return `$XDG_CACHE_HOME/meshmoe`, which defaults to `~/.cache/meshmoe`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meshmoe")
