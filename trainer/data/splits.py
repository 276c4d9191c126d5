"""Tells a dataset's validation and test files from its training files, by their names.

A downloaded dataset often has all its splits in one folder, and training on that folder would leak
the test set. But a word such as "test" may also be part of a title or of a source file's name, so
the names around it decide, and a case that stays ambiguous is refused.
"""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from meshmoe.trainer.errors import UserError, listed

P = TypeVar("P", bound=Any)  # a `Path`, or a path in a store

_HELD_OUT = re.compile(
    r"(val|valid|validation|test|testing|eval|evaluation|dev|heldout)(set|data)?s?"
)
_TRAINING = re.compile(r"(pre)?train(ing)?(set|data)?")
_FILLER_WORDS = "of", "set", "data", "split", "part", "shard"
# In a tree of source code, `train.py` and `test_io.py` are not splits.
_CODE_SUFFIX = re.compile(r"\.(py[ix]?|ipynb|[ch](pp|c)?|cuh?|rs|go|java|[jt]sx?|rb|sh|ya?ml|toml)")
# Such a file may be one document that is named by its title.
_PROSE_SUFFIXES = ".txt", ".text", ".md", ".rst"
_MAX_SPLIT_FILES = 16  # more text files than this are a collection of documents


def _words(name: str) -> list[str]:
    """Split a name into words at punctuation, digits and changes of case."""
    name = re.sub(r"(?i)(held|hold)[-_ ]?out", "_heldout_", name)
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+", name)
    return [word for word in map(str.lower, words) if word not in _FILLER_WORDS]


def _without(split: re.Pattern[str], words: list[str]) -> tuple[str, ...] | None:
    """Return the words other than the split's name, or None if no word names that split."""
    others = tuple(word for word in words if not split.fullmatch(word))
    return others if len(others) < len(words) else None


def held_out_files(key: str, files: Sequence[P], root: P) -> list[P]:
    """Return those of `files`, which lie under `root`, that are named as an evaluation split.

    That is certain for `test-00001.txt`, for `wiki.test.txt` beside `wiki.train.txt` or `wiki.txt`,
    and for any file of rows or ids. `blood-test.txt` may be a document: it is trained on among many
    files, and refused among few.
    """
    data = [file for file in files if not _CODE_SUFFIX.fullmatch(file.suffix.lower())]
    is_code = 2 * len(data) < len(files)
    names = {file: [*file.relative_to(root).parent.parts, file.stem] for file in data}
    words = {name: _words(name) for parts in names.values() for name in parts}
    # What a split's name looks like without the split word: `wiki`, given `wiki.train` or `wiki`.
    base_names = {_without(_TRAINING, name) for name in words.values()} - {None}
    base_names |= {tuple(name) for name in words.values() if name}

    def is_held_out(file: P) -> bool:
        suffix = file.suffix.lower()
        # `wiki.test` and `corpus.dev` have the split as their suffix.
        if _HELD_OUT.fullmatch(suffix[1:]):
            return True
        for name in names[file]:
            other_words = _without(_HELD_OUT, words[name])
            if other_words is None:
                continue
            if other_words in base_names:
                return True
            if not other_words:  # the name is just the split's, as in `test-00001`
                if not is_code and suffix not in (".md", ".rst"):
                    return True
                continue
            in_training_folder = any(_without(_TRAINING, words[part]) == () for part in names[file])
            if is_code or in_training_folder or " " in name:
                continue
            if suffix not in _PROSE_SUFFIXES:
                return True
            if len(data) <= _MAX_SPLIT_FILES:
                raise UserError(
                    f"{key}: {file} may be a split for evaluation, or a document. Move it out of "
                    f"{root} to hold it out, or rename it to train on it."
                )
        return False

    return list(filter(is_held_out, data))


def training_files(key: str, files: Sequence[P], root: P) -> tuple[list[P], list[P]]:
    """Divide the files of a folder or a glob into those to train on and those to skip."""
    skipped = dict.fromkeys(held_out_files(key, files, root))
    if skipped and len(skipped) == len(files):
        raise UserError(
            f"{key}: {root} holds only files that are named for evaluation: "
            f"{listed(file.name for file in files[:3])}. To read them, name each one."
        )
    return [file for file in files if file not in skipped], list(skipped)


def glob_root(pattern: P) -> P | None:
    """Return the folder below which a folder or a glob selects files.

    Return None if the user chose explicitly: a single file, or a glob that names the split.
    """
    wildcard = next((n for n, part in enumerate(pattern.parts) if re.search(r"[*?[]", part)), None)
    if wildcard is None:
        return pattern if pattern.is_dir() else None
    is_named = _without(_HELD_OUT, _words("/".join(pattern.parts[wildcard:]))) is not None
    root = pattern
    for _ in pattern.parts[wildcard:]:
        root = root.parent
    return None if is_named else root
