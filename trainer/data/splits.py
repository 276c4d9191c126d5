"""Tells a data set's validation and test files from its training files, by their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from trainer.errors import UserError, listed

_SPLIT = r"val|valid|validation|test|testing|eval|evaluation|dev|(?:held|hold)[-_ ]?out"
_HELD_OUT = re.compile(rf"(?<![a-z])({_SPLIT})(?:set|data)?s?(?![a-z])", re.I)
_TRAINING = re.compile(r"(?<![a-z])(pre)?train(ing)?(set|data)?(?![a-z])", re.I)
# In a tree of source code, `train.py` and `test_io.py` are no splits.
_CODE = re.compile(r"\.(py[ix]?|ipynb|[ch](pp|c)?|cuh?|rs|go|java|[jt]sx?|rb|sh|ya?ml|toml|md|rst)")


def held_out(files: Sequence[Path], root: Path) -> list[Path]:
    """Return those of `files`, which lie under `root`, that are named for evaluation.

    A file's own name counts before its folders'. With no training split in sight, the split's
    name must stand apart, as it does in `test-00001.parquet` and not in `driving test.txt`.
    """
    data = [file for file in files if not _CODE.fullmatch(file.suffix.lower())]
    names = {file: file.relative_to(root).parts or (file.name,) for file in data}
    has_training = any(_TRAINING.search(name) for parts in names.values() for name in parts)
    is_code = 2 * len(data) < len(files)

    def is_held_out(file: Path) -> bool:
        for name in reversed(names[file]):
            if found := _HELD_OUT.search(name):
                words = re.split(r"[._-]", name.lower())
                return has_training or (found[0].lower() in words and not is_code)
            if _TRAINING.search(name):
                return False
        return False

    return list(filter(is_held_out, data))


def training_files(key: str, files: Sequence[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Split what a folder or a glob has found into the files to train on, and the others."""
    apart = dict.fromkeys(held_out(files, root))
    if apart and len(apart) == len(files):
        raise UserError(
            f"{key}: {root} holds only files that are named for evaluation: "
            f"{listed(file.name for file in files[:3])}. To read them, name each one."
        )
    return [file for file in files if file not in apart], list(apart)


def glob_root(pattern: Path) -> Path | None:
    """Return the folder below which a glob chooses. None: its own text names the split."""
    fixed = next((n for n, part in enumerate(pattern.parts) if re.search(r"[*?[]", part)), None)
    if fixed is None:
        return pattern if pattern.is_dir() else None
    return (
        None if _HELD_OUT.search("/".join(pattern.parts[fixed:])) else Path(*pattern.parts[:fixed])
    )
