"""Pins a model that a run reads and does not save, by checksums: LoRA's base, or a teacher."""

from collections.abc import Callable, Mapping

import torch.distributed as dist

from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import TENSORS, Pinned
from meshmoe.trainer.checkpoint.reading import Checkpoint, raise_if_damaged, sha256
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location, absolute, in_parallel, is_folder, locate

Hasher = Callable[[Mapping[str, Location]], dict[str, str]]  # from files to checksums, by name

_KEY = "it"  # what messages from below call the model


def hash_here(files: Mapping[str, Location]) -> dict[str, str]:
    """Checksum the files in this process."""
    try:
        return dict(zip(files, in_parallel(sha256, files.values()), strict=True))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None


def hash_on_all_ranks(files: Mapping[str, Location]) -> dict[str, str]:
    """Checksum the files, each on one rank. This is a collective."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    by_rank: list[dict[str, str]] = [{}] * ranks
    dist.all_gather_object(by_rank, hash_here(dict(sorted(files.items())[rank::ranks])))
    return dict(sorted(item for checksums in by_rank for item in checksums.items()))


def unpinned(path: str, revision: str | None) -> Pinned:
    """Return the reference to a model, still without its checksums."""
    if is_folder(path):
        return Pinned(str(absolute(path)), None, {})
    return Pinned(path, revision, {})


def _checksums(model: Pinned, hasher: Hasher) -> dict[str, str]:
    folder = locate(model.path)
    if not history.is_checkpoint(folder):
        files = hub.weight_files(_KEY, model.path, model.revision)
        files.append(hub.model_folder(_KEY, model.path, model.revision) / hub.CONFIG)
        return hasher({file.name: file for file in files})
    written = Checkpoint.open(folder).manifest.files
    found = hasher({n: folder / n for n in written if n.endswith(".safetensors") or n == TENSORS})
    damaged = [name for name, checksum in found.items() if checksum != written[name].sha256]
    raise_if_damaged(folder, [f"{name} fails its checksum" for name in damaged])
    return found


def pin(model: Pinned, hasher: Hasher, what: str, remedy: str) -> Pinned:
    """Return the reference with its checksums. If it has some already, they must still hold."""
    if not model.files and history.is_checkpoint(locate(model.path)):
        history.protect(locate(model.path))
    try:
        found = _checksums(model, hasher)
    except UserError as error:
        cause = str(error).removeprefix(f"{_KEY}: ")
        raise UserError(f"{what} cannot be read: {cause}\n{remedy}") from None
    if model.files and found != model.files:
        name = next(n for n in found | model.files if found.get(n) != model.files.get(n))
        raise UserError(
            f"{what} has changed: {name} of {model.path} is not what the run was trained with.\n"
            f"{remedy}"
        )
    return Pinned(model.path, model.revision, found)
