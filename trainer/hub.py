"""From a Hugging Face name or a folder to a folder on this machine."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.errors import UserError

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", TEMPLATE, TEMPLATE_JSON),
)

_SMALL_FILES = CONFIG, GENERATION, INDEX, NAMED_TEMPLATES, *TOKENIZER_FILES
_LARGEST_FILE = 1 << 28  # of those, in bytes
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SECONDS_FRESH = 60
_fetched: dict[tuple[str, str | None], Path] = {}  # by name and revision: a process asks once


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def resolve(key: str, name: str, revision: str | None) -> str | None:
    """Return the commit that a branch or tag points to now, or None for a folder.

    Without the hub, it is the commit that the cache last saw.
    """
    folder = small_files(key, name, revision, refresh=True)
    return None if Path(name).is_dir() else folder.name


def small_files(key: str, name: str, revision: str | None = None, *, refresh: bool = False) -> Path:
    """The folder, with all but the weights. With `refresh`, the hub is asked for newer ones."""
    if (path := Path(name)).is_dir():
        return path.absolute()
    if path.exists():
        raise UserError(f"{key}: {path.absolute()} is a file. Give the folder that holds it.")
    if not _NAME.fullmatch(name):
        raise UserError(f"{key}: {path.absolute()} is not a folder.")
    if (name, revision) not in _fetched:
        with _one_at_a_time(name):
            folder = _cached(name, revision)
            trusted = _a_peer_has_asked(name, revision) or (not refresh and _has_tokenizer(folder))
            if folder is None or not trusted:
                folder = _download(key, name, revision, _SMALL_FILES, fallback=folder, quiet=True)
                with contextlib.suppress(OSError):
                    _last_request(name).write_text(revision or "")
        _fetched[name, revision] = _fetched[name, folder.name] = folder
    return _fetched[name, revision]


def weight_files(key: str, name: str, revision: str | None = None) -> list[Path]:
    folder, on_hub = small_files(key, name, revision), not Path(name).is_dir()
    names = [WEIGHTS]
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        listing = read_json(key, folder / INDEX).get("weight_map")
        if not (isinstance(listing, dict) and all(isinstance(n, str) for n in listing.values())):
            raise UserError(f"{key}: {folder / INDEX} has no weight_map of names to files.")
        names = sorted(set(listing.values()))
    if on_hub:
        with _one_at_a_time(name):
            if not all((folder / one).exists() for one in names):
                _download(key, name, folder.name, names)
    if names == [WEIGHTS] and not (folder / WEIGHTS).exists():
        pickled = [file.name for file in folder.iterdir() if file.suffix in (".bin", ".pt", ".pth")]
        lacks = f"{key}: {name} has no {WEIGHTS} or {INDEX}"
        if not pickled and not on_hub:  # the hub's pickles are never downloaded
            raise UserError(f"{lacks}.")
        only = f", only {min(pickled)}" if pickled else ""
        raise UserError(
            f"{lacks}{only}.\nPickled weights can run code, and are not read. "
            "If you trust them, load them in transformers and save_pretrained."
        )
    return [folder / one for one in names]


def _read_small(key: str, path: Path) -> bytes:
    if (size := path.stat().st_size) > _LARGEST_FILE:
        raise UserError(f"{key}: {path} has {size:,} bytes, and the limit is {_LARGEST_FILE:,}.")
    return path.read_bytes()


def read_json(key: str, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_read_small(key, path))
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{key}: {path} is not whole, valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{key}: {path} must hold a JSON object.")
    return content


def read_files(key: str, folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    """Those of them that are there."""
    try:
        return {n: _read_small(key, folder / n) for n in names if (folder / n).exists()}
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # no valid name, as the download will say
        for file in (CONFIG, TOKENIZER):
            if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(found).parent
    return None


def _has_tokenizer(folder: Path | None) -> bool:
    """Other tools cache only what they need: `AutoConfig` leaves the config alone."""
    return folder is not None and all((folder / n).exists() for n in (TOKENIZER, TOKENIZER_CONFIG))


def _lock_file(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, ".locks", f"meshmoe--{name.replace('/', '--')}.lock")


def _last_request(name: str) -> Path:
    """Return the file that says which revision the hub was last asked for, and by its age, when."""
    return _lock_file(name).with_suffix(".asked")


def _a_peer_has_asked(name: str, revision: str | None) -> bool:
    """Return whether this rank may take the cache's word, which spares the hub a request a rank.

    Rank 0 never does. Every rank runs its job, and so loads its commit in the end.
    """
    if (rank := rank_from_environment()) is None or rank.index == 0:
        return False
    try:
        file = _last_request(name)
        fresh = abs(time.time() - file.stat().st_mtime) < _SECONDS_FRESH
        return fresh and file.read_text() == (revision or "")
    except OSError:
        return False


@contextlib.contextmanager
def _one_at_a_time(name: str) -> Iterator[None]:
    """The first rank of a node downloads, and the others then find the files."""
    from filelock import FileLock

    path = _lock_file(name)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # a read-only cache still serves
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path))
        yield


def _download(
    key: str,
    name: str,
    revision: str | None,
    files: Sequence[str],
    *,
    fallback: Path | None = None,
    quiet: bool = False,
) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    silenced = quiet and not utils.are_progress_bars_disabled()
    if silenced:
        utils.disable_progress_bars()
    elif not quiet:
        print(f"Downloading the weights of {name}.", file=sys.stderr, flush=True)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # those of its HTTP library differ between its versions
        if isinstance(error, errors.RevisionNotFoundError) and not is_commit(revision):
            fallback = None  # the branch is gone, and the cache must not hide that
        if fallback is not None:
            return fallback
        causes = error, error.__cause__
        log_in = "`hf auth login`, or HF_TOKEN, gives meshmoe your access."
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            why = f"is gated. Accept its terms on its page on the hub.\n{log_in}"
        elif isinstance(error, errors.RevisionNotFoundError):
            why = f"has no branch, tag or commit '{revision or 'main'}'. Check model.revision."
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            why = f"is no folder here, and the hub has no such model, or it is private.\n{log_in}"
        else:
            said = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            at = f" at {revision}" if revision else ""
            why = (
                f"is no folder here, and could not be fetched from the hub{at}: {said}\n"
                "Check the name and the network, or download it elsewhere and give the folder."
            )
        raise UserError(f"{key}: {name} {why}") from None
    finally:
        if silenced:
            utils.enable_progress_bars()
