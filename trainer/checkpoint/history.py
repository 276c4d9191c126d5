"""Manages a run's series of checkpoints: lists them, finds the newest good one, prunes old ones."""

import contextlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from pathlib import Path

from meshmoe.trainer.checkpoint import uploads
from meshmoe.trainer.checkpoint.format import MANIFEST, STATE, RunState
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged, read_json
from meshmoe.trainer.checkpoint.writing import UNFINISHED, staging_path
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import Unreadable, UserError
from meshmoe.trainer.files import replace_file
from meshmoe.trainer.stores import (
    Location,
    abort_uploads,
    absolute,
    children,
    in_parallel,
    reading_from,
    requesting,
)

logger = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
_PINNED = ".pinned"  # the suffix of a file beside a checkpoint that another run needs


def folder_for(run: Location, step: int) -> Location:
    """Return the folder of a run's checkpoint at `step`."""
    return run / CHECKPOINTS / f"step-{step:06d}"


def saved_steps(run: Location) -> dict[int, Location]:
    """Return the folders of a run's checkpoints by step, newest first."""
    try:  # a glob would treat a folder that cannot be listed as empty
        found = _step_folders(run)
        unfinished = _unfinished_uploads(found.values())
    except OSError as error:
        if isinstance(error, NotADirectoryError) and not run.is_dir():
            return {}
        raise Unreadable(f"{run / CHECKPOINTS} cannot be listed: {error.strerror}.") from None
    return {step: path for step, path in found.items() if path not in unfinished}


def _step_folders(run: Location) -> dict[int, Location]:
    with requesting(run):
        paths = children(run / CHECKPOINTS)
    found = {int(m[1]): path for path in paths if (m := re.fullmatch(r"step-(\d+)", path.name))}
    return {step: found[step] for step in sorted(found, reverse=True)}


def _unfinished_uploads(folders: Collection[Location]) -> list[Location]:
    """Return those that a store's marker hides. A local copy of a bucket may have them too."""

    def is_hidden(folder: Location) -> bool:
        if not isinstance(folder, Path):
            return uploads.is_unfinished(folder)
        with contextlib.suppress(OSError):  # opening the checkpoint will report it
            return uploads.is_unfinished(folder)
        return False

    return list(itertools.compress(folders, in_parallel(is_hidden, folders)))


def is_checkpoint(path: Location) -> bool:
    """Return whether `path` is a checkpoint's folder, even a damaged one."""
    with reading_from(path):
        return (path / MANIFEST).exists() or (path / STATE).exists()


def existing_folder(key: str, text: str | Location) -> Location:
    """Return the absolute path of a readable folder that the user gave as `key`, or refuse it."""
    path = absolute(text, key)
    try:
        if isinstance(path, Path):
            os.scandir(path).close()
        elif not children(path):
            raise FileNotFoundError
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{key}: {path} is not a folder.") from None
    except OSError as error:
        raise Unreadable(f"{key}: {path} cannot be read: {error.strerror}.") from None
    return path


def candidates(key: str, text: str | Location) -> list[Location]:
    """Return the checkpoints that a user's path stands for: itself, or a run's, newest first."""
    path = existing_folder(key, text)
    with reading_from(path):
        is_unfinished = _unfinished_uploads([path])
    if is_unfinished:
        raise UserError(f"{key}: {path} is unfinished. It is being written, or its writer died.")
    if is_checkpoint(path):
        return [path]
    if found := saved_steps(path.parent if path.name == CHECKPOINTS else path):
        return list(found.values())
    raise UserError(f"{key}: {path} is no checkpoint, and has none in {CHECKPOINTS}/.")


@dataclass(frozen=True)
class NewestGood:
    """The newest intact checkpoint, and what is wrong with each newer one."""

    checkpoint: Checkpoint
    damaged: dict[Location, str]

    def warnings(self) -> list[str]:
        """Return a warning for each damaged checkpoint that was skipped."""
        instead = f"Using step {self.checkpoint.state.step}, the last good checkpoint."
        return [f"{problem} {instead}" for problem in self.damaged.values()]


def newest_good(paths: list[Location], verify: Callable[[Checkpoint], None]) -> NewestGood:
    """Return the first of `paths` that opens and passes `verify`, which may raise `Damaged`."""
    damaged: dict[Location, str] = {}
    for path in paths:
        try:
            checkpoint = Checkpoint.open(path)
            if checkpoint.manifest.kind == "shards":
                raise UserError(f"{path} holds split shards. Run `meshmoe checkpoint merge` on it.")
            verify(checkpoint)
            return NewestGood(checkpoint, damaged)
        except Damaged as error:
            damaged[path] = str(error)
    raise Damaged("\n".join(damaged.values()))


def newest_state(path: str | Location | None) -> RunState | None:
    """Return the state of a checkpoint, or of a run's newest, or None if it has no good one.

    This is for composing a config, and damage is reported later, when the run starts. A failure to
    read is raised: if storage recovered, the run would resume without its saved settings.
    """
    try:
        if path is not None:
            return newest_good(candidates("", path), lambda _: None).checkpoint.state
    except Unreadable as error:
        raise Unreadable(str(error).removeprefix(": ")) from None
    except UserError:
        pass
    return None


def continued_state(config: RunConfig) -> RunState | None:
    """Return the state that a run will resume or branch from, unless that proves damaged."""
    places = config.run_dir, config.checkpoint.resume_from
    return next(filter(None, map(newest_state, places)), None)


def newest_verified(path: str | Location) -> Checkpoint:
    """Return the newest checkpoint at a command's PATH whose checksums hold, and warn of others."""
    found = newest_good(candidates("PATH", path), Checkpoint.require_checksums)
    for warning in found.warnings():
        logger.warning(warning)
    return found.checkpoint


def quarantine(damaged: Location) -> Location:
    """Rename a damaged checkpoint so that it is neither loaded nor pruned. Return its new path."""
    target, number = damaged.with_name(f"{damaged.name}.damaged"), 1
    while target.exists():
        number += 1
        target = damaged.with_name(f"{damaged.name}.damaged-{number}")
    if isinstance(damaged, Path):
        return damaged.rename(str(target))
    uploads.move_folder(damaged, target)  # type: ignore[arg-type]
    return target


def clear_unfinished(run: Location) -> None:
    """Delete what interrupted saves have left. The caller must hold the run's lock."""
    if not isinstance(run, Path):
        abort_uploads(run / CHECKPOINTS)
    staging = [path for path in children(run / CHECKPOINTS) if path.name.startswith(UNFINISHED)]
    for path in (*staging, *_unfinished_uploads(_step_folders(run).values())):
        _delete(path)


def permanent_steps(run: Location) -> set[int]:
    """Return the steps that the run's earlier settings promised never to delete.

    A checkpoint is permanent if the settings in it, or in any later checkpoint, would keep it.
    """
    permanent: set[int] = set()
    keeps_all, intervals = False, set[int]()
    for step, path in saved_steps(run).items():
        try:
            config = read_json(path, STATE, RunState).config["checkpoint"]
        except UserError:  # without its settings, we cannot tell that it may be deleted
            permanent.add(step)
            continue
        keeps_all |= config["keep"] is None
        if config["keep_every"]:
            intervals.add(config["keep_every"])
        if keeps_all or any(step % interval == 0 for interval in intervals):
            permanent.add(step)
    return permanent


def protect(checkpoint: Location) -> None:
    """Keep a run from pruning this checkpoint, which is another run's base or teacher."""
    folder = checkpoint.resolve()
    if folder.parent.name == CHECKPOINTS:
        with contextlib.suppress(OSError):  # a read-only folder, or someone else's
            replace_file(folder.with_suffix(_PINNED), b"")


def prune(
    run: Location, keep: int | None, keep_every: int | None, permanent: Container[int] = ()
) -> None:
    """Delete all but the newest `keep` checkpoints, multiples of `keep_every`, and `permanent`.

    Those that `protect` has marked stay too.
    """
    if not keep:
        return
    for step, path in list(saved_steps(run).items())[keep:]:
        if step in permanent or (keep_every and step % keep_every == 0):
            continue
        if path.with_suffix(_PINNED).exists():
            continue
        if isinstance(path, Path):  # so that a crash cannot leave half of it under its real name
            path = path.rename(staging_path(path.parent))
        _delete(path)


def _delete(path: Location) -> None:
    if not isinstance(path, Path):
        uploads.delete_folder(path)
    elif path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
