"""Resolves a Hugging Face model name to files on this machine. A folder or a URL stays as it is.

Downloads go through `huggingface_hub.snapshot_download`. It locks each file in the cache, so that
ranks which share a cache download it once, and it uses the cache when the hub is unreachable. This
module chooses the files, and turns failures into errors that a user can act on.

In every function, `key` is the config key or flag that named the model, for error messages.
huggingface_hub is imported late, because most commands never need it.
"""

import contextlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import (
    MARKER,
    Location,
    absolute,
    children,
    is_folder,
    is_url,
    os_errors,
    reading_from,
)

logger = logging.getLogger(__name__)

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", TEMPLATE, TEMPLATE_JSON),
)

# A multimodal model's settings for its images, video and audio.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)

_SMALL_FILES = CONFIG, GENERATION, INDEX, NAMED_TEMPLATES, *TOKENIZER_FILES, *PROCESSOR_FILES
_SMALL_FILE_LIMIT = 1 << 28  # bytes
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")

# By name and revision. A process resolves a branch once, so it cannot see two commits of it.
_snapshots: dict[tuple[str, str | None], Location] = {}


def is_commit(revision: str | None) -> bool:
    """Return whether `revision` is a full commit hash, and not a branch or a tag."""
    return bool(_COMMIT.fullmatch(revision or ""))


def resolve_commit(key: str, name: str, revision: str | None) -> str | None:
    """Return the commit that a branch or tag points to now, or None for a local folder.

    If the hub is unreachable, it is the commit that the cache last saw.
    """
    folder = model_folder(key, name, revision, refresh=not is_commit(revision))
    return None if is_folder(name) else folder.name


def model_folder(
    key: str, name: str, revision: str | None = None, *, refresh: bool = False
) -> Location:
    """Return a folder with the model's config and tokenizer. The weights are not downloaded.

    A cached tokenizer is used without asking the hub, unless `refresh` is set.
    """
    if is_url(name):
        return _folder_in_store(key, name)
    if (path := Path(name)).is_dir():
        return path.absolute()
    if path.exists():
        raise UserError(f"{key}: {path.absolute()} is a file. Give the folder that holds it.")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f"{key}: {path.absolute()} is not a folder.")
    if (name, revision) not in _snapshots:
        with _explained_errors(key, name, revision):
            cached = None if refresh else _cached_tokenizer(name, revision)
            folder = cached or _download_small_files(name, revision)
        _snapshots[name, revision] = _snapshots[name, folder.name] = folder
    return _snapshots[name, revision]


def _folder_in_store(key: str, url: str) -> Location:
    folder = absolute(url, key)
    with reading_from(folder):
        names = [file.name for file in children(folder)]
    if not names:
        raise UserError(f"{key}: {url} is not a folder.")
    if MARKER in names:
        raise UserError(f"{key}: {url} is unfinished. It is being written, or its writer died.")
    return folder


def weight_files(key: str, name: str, revision: str | None = None) -> list[Location]:
    """Return the model's safetensors files, after downloading any that the cache lacks."""
    folder, on_hub = model_folder(key, name, revision), not is_folder(name)
    names = [WEIGHTS]
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        listing = read_json(key, folder / INDEX).get("weight_map")
        if not (isinstance(listing, dict) and all(isinstance(n, str) for n in listing.values())):
            raise UserError(f"{key}: {folder / INDEX} has no weight_map of names to files.")
        names = sorted(set(listing.values()))

    if on_hub and not all((folder / one).exists() for one in names):
        rank = rank_from_environment()
        if verbose := rank is None or rank.index == 0:
            logger.info("Downloading the weights of %s.", name)
        with _explained_errors(key, name, folder.name):
            _download(name, folder.name, names, progress=verbose)

    if names == [WEIGHTS] and not (folder / WEIGHTS).exists():
        pickled = [file.name for file in folder.iterdir() if file.suffix in (".bin", ".pt", ".pth")]
        problem = f"{key}: {name} has no {WEIGHTS} or {INDEX}"
        if pickled:
            problem += f", only {min(pickled)}"
        elif not on_hub:  # a hub model may have pickles, which we never download
            raise UserError(f"{problem}.")
        raise UserError(
            f"{problem}.\nPickled weights can run code, and are not read. "
            "If you trust them, load them in transformers and save_pretrained."
        )
    return [folder / one for one in names]


def read_json(key: str, path: Location) -> dict[str, Any]:
    """Return the JSON object in one of a model's files."""
    try:
        content = json.loads(_read_small_file(key, path))
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{key}: {path} is not complete, valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{key}: {path} must hold a JSON object.")
    return content


def read_files(key: str, folder: Location, names: Sequence[str]) -> dict[str, bytes]:
    """Return the contents of those of the named files that exist in `folder`."""
    try:
        if is_url(folder):  # one listing spares two requests for each file that is absent
            with os_errors(folder):
                present = {file.name for file in folder.iterdir()}
            names = [name for name in names if name.partition("/")[0] in present]
        return {n: _read_small_file(key, folder / n) for n in names if (folder / n).exists()}
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _read_small_file(key: str, path: Location) -> bytes:
    with os_errors(path):
        if (size := path.stat().st_size) > _SMALL_FILE_LIMIT:
            raise UserError(
                f"{key}: {path} has {size:,} bytes, and the limit is {_SMALL_FILE_LIMIT:,}."
            )
        return path.read_bytes()


def _download(
    name: str,
    revision: str | None,
    files: Sequence[str],
    *,
    progress: bool = False,
    cache_only: bool = False,
) -> Location:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with contextlib.nullcontext() if progress else disable_progress_bars():
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(files), local_files_only=cache_only
        )
    return Path(folder)


def _cached_tokenizer(name: str, revision: str | None) -> Location | None:
    """Return the cached snapshot, if it has the tokenizer and is not known to lack a file."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        folder = _download(name, revision, _SMALL_FILES, cache_only=True)
    except LocalEntryNotFoundError:
        return None
    # Other tools cache only what they need: `AutoConfig` fetches nothing but the config.
    return folder if all((folder / one).exists() for one in (TOKENIZER, TOKENIZER_CONFIG)) else None


def _download_small_files(name: str, revision: str | None) -> Location:
    from huggingface_hub import errors

    try:
        return _download(name, revision, _SMALL_FILES)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception:
        # A proxy refuses, as on many compute nodes, or the hub is unreachable and the cache lacks
        # some files. Most are optional, so any cached snapshot of the revision will do.
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return _download(name, revision, [], cache_only=True)
        raise


@contextlib.contextmanager
def _explained_errors(key: str, name: str, revision: str | None) -> Iterator[None]:
    """Turn a failed download into a `UserError` that gives the cause and the remedy."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the HTTP client's errors come through too
        log_in = "`hf auth login`, or HF_TOKEN, gives meshmoe your access."
        if any(isinstance(cause, errors.GatedRepoError) for cause in (error, error.__cause__)):
            why = f"is gated. Accept its terms on its page on the hub.\n{log_in}"
        elif isinstance(error, errors.RevisionNotFoundError):
            why = f"has no branch, tag or commit '{revision or 'main'}'. Check model.revision."
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            why = f"is no folder here, and the hub has no such model, or it is private.\n{log_in}"
        else:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            at = f" at {revision}" if revision else ""
            why = (
                f"is no folder here, and could not be fetched from the hub{at}: {cause}\n"
                "Check the name and the network, or download it elsewhere and give the folder."
            )
        raise UserError(f"{key}: {name} {why}") from None
