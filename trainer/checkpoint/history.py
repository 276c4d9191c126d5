"""A run's checkpoints as a series: which is the newest good one, and which may go."""

import contextlib
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path

from meshmoe.trainer.checkpoint.format import MANIFEST, STATE, RunState
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged, read_json
from meshmoe.trainer.checkpoint.writing import UNFINISHED, aside_in
from meshmoe.trainer.errors import UserError

CHECKPOINTS = "checkpoints"


def folder_for(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:06d}"


def saved_steps(run: Path) -> dict[int, Path]:
    """Newest first."""
    parent = run / CHECKPOINTS
    try:  # a glob would take a folder that cannot be listed for an empty one
        paths = list(parent.iterdir()) if parent.exists() else []
    except OSError as error:
        raise UserError(f"{parent} cannot be listed: {error.strerror}.") from None
    found = {int(m[1]): path for path in paths if (m := re.fullmatch(r"step-(\d+)", path.name))}
    return dict(sorted(found.items(), reverse=True))


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / STATE).exists()


def existing_folder(key: str, text: str | Path) -> Path:
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        os.scandir(path).close()
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{key}: {path} is not a folder.") from None
    except OSError as error:
        raise UserError(f"{key}: {path} cannot be read: {error.strerror}.") from None
    return path


def candidates(key: str, text: str | Path) -> list[Path]:
    """What a user's path stands for: one checkpoint, or a run's, newest first."""
    path = existing_folder(key, text)
    if is_checkpoint(path):
        return [path]
    if found := saved_steps(path.parent if path.name == CHECKPOINTS else path):
        return list(found.values())
    raise UserError(f"{key}: {path} is no checkpoint, and has none in {CHECKPOINTS}/.")


@dataclass(frozen=True)
class Found:
    checkpoint: Checkpoint
    passed_over: dict[Path, str]  # the newer ones, with what is wrong with each

    def warnings(self) -> list[str]:
        instead = f"Using step {self.checkpoint.state.step}, the last good checkpoint."
        return [f"{fault} {instead}" for fault in self.passed_over.values()]


def newest_good(paths: list[Path], check: Callable[[Checkpoint], None]) -> Found:
    """`check` raises `Damaged` for tensor files that fail their checksums."""
    passed_over: dict[Path, str] = {}
    for path in paths:
        try:
            checkpoint = Checkpoint.open(path)
            if checkpoint.manifest.kind == "shards":
                raise UserError(f"{path} holds split shards. Run `meshmoe checkpoint merge` on it.")
            check(checkpoint)
            return Found(checkpoint, passed_over)
        except Damaged as error:
            passed_over[path] = str(error)
    raise Damaged("\n".join(passed_over.values()))


def newest_state(path: str | Path | None) -> RunState | None:
    """Return that of a checkpoint, or of a run's newest. What is wrong with it is said later."""
    with contextlib.suppress(UserError):
        if path is not None:
            return newest_good(candidates("", path), lambda _: None).checkpoint.state
    return None


def newest_checked(path: str | Path) -> Checkpoint:
    """For a command's PATH, with a warning of each newer one that is damaged."""
    found = newest_good(candidates("PATH", path), Checkpoint.require_checksums)
    for warning in found.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    return found.checkpoint


def set_aside(damaged: Path) -> Path:
    """It no longer counts as a checkpoint, and is never deleted."""
    for number in itertools.count(1):
        target = damaged.with_name(f"{damaged.name}.damaged{f'-{number}' * (number > 1)}")
        if not target.exists():
            break
    return damaged.rename(target)


def _delete(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def clear_unfinished(run: Path) -> None:
    """Only for the holder of the run's lock."""
    for path in (run / CHECKPOINTS).glob(f"{UNFINISHED}*"):
        _delete(path)


def kept_for_good(run: Path) -> set[int]:
    """Return the steps that the run's earlier settings promised never to delete."""
    steps, kept = saved_steps(run), set[int]()
    rules = set[tuple[bool, int | None]]()  # of this checkpoint and of later ones
    for step, path in steps.items():
        try:
            config = read_json(path, STATE, RunState).config["checkpoint"]
            rules.add((config["keep"] is None, config["keep_every"]))
        except UserError:  # nothing says that it may go
            kept.add(step)
        if any(keeps_all or (every and step % every == 0) for keeps_all, every in rules):
            kept.add(step)
    return kept


def prune(run: Path, keep: int | None, keep_every: int | None, kept: Container[int] = ()) -> None:
    for step, path in list(saved_steps(run).items())[keep:] if keep else []:
        if step not in kept and (not keep_every or step % keep_every):
            _delete(path.rename(aside_in(path.parent)))  # half of one must not be left by its name
