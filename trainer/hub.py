"""From a Hugging Face name or a folder to a folder on this machine."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launch.launcher import rank_from_environment
from trainer.errors import UserError

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TOKENIZER_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
)

_SMALL_FILES = CONFIG, GENERATION, INDEX, *TOKENIZER_FILES
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_fetched: dict[str, Path] = {}  # so a process asks once, and keeps to one revision


def small_files(key: str, name: str, *, refresh: bool = False) -> Path:
    """The folder, with all but the weights. With `refresh`, the hub is asked for newer ones."""
    if (path := Path(name)).is_dir():
        return path.absolute()
    if path.exists():
        raise UserError(f"{key}: {path.absolute()} is a file. Give the folder that holds it.")
    if not _NAME.fullmatch(name):
        raise UserError(f"{key}: {path.absolute()} is not a folder.")
    if name not in _fetched:
        rank = rank_from_environment()
        with _one_at_a_time(name):
            cached = _cached(name)
            first = rank is None or rank.local_index == 0
            if cached is None or (refresh and first) or not _seems_whole(cached, model=refresh):
                cached = _download(key, name, _SMALL_FILES, fallback=cached, quiet=True)
        _fetched[name] = cached
    return _fetched[name]


def weight_files(key: str, name: str) -> list[Path]:
    folder = small_files(key, name)
    names = [WEIGHTS]
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        listing = read_json(key, folder / INDEX).get("weight_map")
        if not (isinstance(listing, dict) and all(isinstance(n, str) for n in listing.values())):
            raise UserError(f"{key}: {folder / INDEX} has no weight_map of names to files.")
        names = sorted(set(listing.values()))
    if name in _fetched:
        with _one_at_a_time(name):
            if not all((folder / one).exists() for one in names):
                _download(key, name, names, revision=folder.name)
    if names == [WEIGHTS] and not (folder / WEIGHTS).exists():
        pickled = [file.name for file in folder.iterdir() if file.suffix in (".bin", ".pt", ".pth")]
        lacks = f"{key}: {name} has no {WEIGHTS} or {INDEX}"
        if not pickled and name not in _fetched:  # the hub's pickles are never downloaded
            raise UserError(f"{lacks}.")
        only = f", only {min(pickled)}" if pickled else ""
        raise UserError(
            f"{lacks}{only}.\nPickled weights can run code, and are not read. "
            "If you trust them, load them in transformers and save_pretrained."
        )
    return [folder / one for one in names]


def read_json(key: str, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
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
        return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # no valid name, as the download will say
        for file in (CONFIG, TOKENIZER):
            if isinstance(found := try_to_load_from_cache(name, file), str):
                return Path(found).parent
    return None


def _seems_whole(folder: Path, *, model: bool) -> bool:
    """Other tools cache only what they need: `AutoConfig` leaves the config alone."""
    needs = [(TOKENIZER,), (TOKENIZER_CONFIG,), *[(CONFIG,), (WEIGHTS, INDEX)] * model]
    return all(any((folder / name).exists() for name in either) for either in needs)


@contextlib.contextmanager
def _one_at_a_time(name: str) -> Iterator[None]:
    """The first rank of a node downloads, and the others then find the files."""
    from filelock import FileLock
    from huggingface_hub import constants

    path = Path(constants.HF_HUB_CACHE, ".locks", f"meshmoe--{name.replace('/', '--')}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # a read-only cache still serves
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path))
        yield


def _download(
    key: str,
    name: str,
    files: Sequence[str],
    *,
    revision: str | None = None,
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
        if fallback is not None:
            return fallback
        causes = error, error.__cause__
        log_in = "`hf auth login`, or HF_TOKEN, gives meshmoe your access."
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            why = f"is gated. Accept its terms on its page on the hub.\n{log_in}"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            why = f"is no folder here, and the hub has no such model, or it is private.\n{log_in}"
        else:
            said = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            why = (
                f"is no folder here, and could not be fetched from the hub: {said}\n"
                "Check the name and the network, or download it elsewhere and give the folder."
            )
        raise UserError(f"{key}: {name} {why}") from None
    finally:
        if silenced:
            utils.enable_progress_bars()
