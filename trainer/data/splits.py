"""Tells a data set's validation and test files from its training files, by their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from meshmoe.trainer.errors import UserError, listed

_HELD_OUT = re.compile(
    r"(val|valid|validation|test|testing|eval|evaluation|dev|heldout)(set|data)?s?"
)
_TRAINING = re.compile(r"(pre)?train(ing)?(set|data)?")
_FILLERS = "of", "set", "data", "split", "part", "shard"
# In a tree of source code, `train.py` and `test_io.py` are no splits.
_CODE = re.compile(r"\.(py[ix]?|ipynb|[ch](pp|c)?|cuh?|rs|go|java|[jt]sx?|rb|sh|ya?ml|toml)")
_PROSE = ".txt", ".text", ".md", ".rst"  # such a file may be one document, named by its title
_MOST_SPLITS = 16  # more text files than this are a collection of documents


def _words(name: str) -> list[str]:
    """Split a name at punctuation, digits and changes of case."""
    name = re.sub(r"(?i)(held|hold)[-_ ]?out", "_heldout_", name)
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+", name)
    return [word for word in map(str.lower, words) if word not in _FILLERS]


def _without(split: re.Pattern[str], words: list[str]) -> tuple[str, ...] | None:
    """Return a name's other words, if one of them is that split's."""
    others = tuple(word for word in words if not split.fullmatch(word))
    return others if len(others) < len(words) else None


def held_out(key: str, files: Sequence[Path], root: Path) -> list[Path]:
    """Return those of `files`, which lie under `root`, that are named for evaluation.

    That is certain for `test-00001.txt`, for `wiki.test.txt` beside `wiki.train.txt` or `wiki.txt`,
    and for any file of rows or ids. `blood-test.txt` may be a document, and is refused among few.
    """
    data = [file for file in files if not _CODE.fullmatch(file.suffix.lower())]
    is_code = 2 * len(data) < len(files)
    names = {file: [*file.relative_to(root).parent.parts, file.stem] for file in data}
    words = {name: _words(name) for parts in names.values() for name in parts}
    twins = {_without(_TRAINING, one) for one in words.values()} - {None}
    twins |= {tuple(one) for one in words.values() if one}

    def is_held_out(file: Path) -> bool:
        suffix = file.suffix.lower()
        # `wiki.test` and `corpus.dev` have the split for a suffix.
        if _HELD_OUT.fullmatch(suffix[1:]):
            return True
        for name in names[file]:
            if (others := _without(_HELD_OUT, words[name])) is None:
                continue
            if others in twins or (not others and not is_code and suffix not in (".md", ".rst")):
                return True
            in_training = any(_without(_TRAINING, words[one]) == () for one in names[file])
            if is_code or in_training or " " in name or not others:
                continue
            if suffix not in _PROSE:
                return True
            if len(data) <= _MOST_SPLITS:
                raise UserError(
                    f"{key}: {file} may be a split for evaluation, or a document. Move it out of "
                    f"{root} to hold it out, or rename it to train on it."
                )
        return False

    return list(filter(is_held_out, data))


def training_files(key: str, files: Sequence[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Split what a folder or a glob has found into the files to train on, and the others."""
    apart = dict.fromkeys(held_out(key, files, root))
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
    is_named = _without(_HELD_OUT, _words("/".join(pattern.parts[fixed:]))) is not None
    return None if is_named else Path(*pattern.parts[:fixed])
