"""A sweep from its first check to its table."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.compose.multirun import Multirun, Point
from meshmoe.trainer.engine.ranks import expect_ranks
from meshmoe.trainer.errors import IdleKey, UserError, listed
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.sweep.entry import Entry
from meshmoe.trainer.sweep.local import Local
from meshmoe.trainer.sweep.names import label, placed
from meshmoe.trainer.sweep.slurm import Slurm
from meshmoe.trainer.sweep.table import table

_ALIKE = 4


def run_sweep(app: App) -> int:
    if (rank := rank_from_environment()) is not None and rank.world_size > 1:
        raise UserError(
            "A sweep or a submission starts each job's ranks itself, and a launcher started these. "
            "Run the command without srun or torchrun."
        )
    multirun = Multirun(app)
    suffix = "_sweep" * bool(multirun.swept or multirun.searches)
    given = Path(multirun.folder or "runs").absolute()
    new = [path for path in (given, *given.parents) if not path.exists()]
    folder = run_folder.create(multirun.folder, suffix)
    sweep = _Sweep(folder, searches=multirun.searches)
    try:
        multirun.run(folder, sweep.run_batch)
    except ValueError as error:  # Optuna's: at its settings, or with no best trial to name
        if not multirun.searches or any(one.loss is not None for one in sweep.entries.values()):
            raise
        if not sweep.entries:
            raise UserError(f"hydra.sweeper: {error}") from None
    finally:
        sweep.sum_up()
        for path in [folder] * (multirun.folder is None) + new:
            with contextlib.suppress(OSError):  # a refusal or a dry run leaves nothing behind
                path.rmdir()
    if failed := [entry.name for entry in sweep.entries.values() if entry.state == "failed"]:
        raise UserError(f"{len(failed)} of {len(sweep.entries)} jobs failed: {'; '.join(failed)}")
    return 0


class _Sweep:
    def __init__(self, folder: Path, *, searches: bool) -> None:
        self._folder, self._searches = folder, searches
        self.entries: dict[str, Entry] = {}  # by name, once their batch has passed its checks
        self._slurm: Slurm | None = None

    def run_batch(self, points: list[Point]) -> list[float | None]:
        names = [label(point.swept) or self._folder.name for point in points]
        new = dict(zip(names, points, strict=True))
        entries = {name: Entry(name) for name in new if name not in self.entries}
        refusals: dict[str, list[str]] = {}
        here: list[Entry] = []
        submitted: list[Entry] = []
        for name, entry in entries.items():
            try:
                (submitted if self._check(entry, new[name]) else here).append(entry)
            except UserError as error:
                refusals.setdefault(str(error), []).append(name)
                if [one.error for one in self.entries.values()] == [str(error)] * _ALIKE:
                    self.entries.clear()
                    raise  # no trial has got past this, so the search is not the cause
                if self._searches:  # it has only strayed from the settings that work
                    entry.fail(str(error))
        if refusals and not self._searches:
            raise UserError(_refusal(refusals, len(entries)))
        if not self._searches and (idle := _idle_everywhere(list(entries.values()))):
            raise UserError(idle[0])
        if here and submitted:
            raise UserError("Some of the jobs choose hydra/launcher=slurm and some do not.")
        if self._searches and self._slurm and not self._slurm.waits and not self._slurm.dry_run:
            raise UserError("A search needs each result: leave hydra.launcher.wait at true.")
        self.entries |= entries
        runner = self._slurm if submitted and self._slurm else Local()
        try:
            runner.run([entry for entry in (*here, *submitted) if not _skipped(entry)])
        finally:
            self._note_the_keys(points[0])
        if self._searches and self._slurm and self._slurm.dry_run:
            raise SystemExit(0)
        return [self.entries[name].loss for name in names]

    def _note_the_keys(self, point: Point) -> None:
        started = (one for one in self.entries.values() if one.job and one.folder.exists())
        if point.swept and any(one.folder.parent == self._folder for one in started):
            with contextlib.suppress(OSError):
                (self._folder / run_folder.SWEPT).write_text("\n".join([*point.swept, ""]))

    def _check(self, entry: Entry, point: Point) -> bool:
        """Return whether the job is for SLURM. A key that does nothing in it takes its default."""
        while True:
            try:
                return self._check_as_it_is(entry, point)
            except IdleKey as error:
                if not point.swept or error.key in entry.idle:
                    raise
                entry.idle[error.key] = str(error)

    def _check_as_it_is(self, entry: Entry, point: Point) -> bool:
        config, settings = point.settings(None, entry.idle)
        config = placed(config, point.swept, self._folder)
        if point.swept and history.saved_steps(Path(str(config.run_dir))):  # they have a say too
            config = placed(
                point.settings(config.run_dir, entry.idle)[0], point.swept, self._folder
            )
        if settings is None:
            if config.device == "cpu":
                expect_ranks(2)
            Local().check(entry, config)
        else:
            self._slurm = self._slurm or Slurm(self._folder)
            self._slurm.check(entry, config, settings)
        return settings is not None

    def sum_up(self) -> None:
        entries = list(self.entries.values())
        states, folder = {entry.state for entry in entries}, shlex.quote(str(self._folder))
        if states <= {"not started"} or (self._slurm and self._slurm.dry_run):
            return
        lines = ["", *table(entries)] if states & {"finished", "failed", "stopped"} else []
        folders = [entry.folder for entry in entries if entry.job]
        if any(self._folder not in (one, one.parent) for one in folders):  # run_dir itself varies
            print(*lines, "", f"folder   {os.path.commonpath(folders)}", sep="\n", flush=True)
            return
        lines += ["", f"folder   {self._folder}"]
        if "queued" in states:
            waiting = " hydra.launcher.wait=true" * bool(self._slurm and not self._slurm.waits)
            lines.append(f"results  the same command with run_dir={folder}{waiting} shows them")
        elif states != {"finished"}:
            lines.append(f"go on    the same command with run_dir={folder} runs what is left")
        if "finished" in states:
            lines.append(f"curves   meshmoe report {folder} --out report.html")
        print(*lines, sep="\n", flush=True)


def _idle_everywhere(entries: list[Entry]) -> list[str]:
    """Return why, for each key that does nothing in any job."""
    return [why for key, why in entries[0].idle.items() if all(key in one.idle for one in entries)]


def _skipped(entry: Entry) -> bool:
    if entry.state != "not started" or not entry.collect():
        return False
    print(f"has run already: {entry.name}", flush=True)
    for warning in entry.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return True


def _refusal(refusals: dict[str, list[str]], jobs: int) -> str:
    if sum(map(len, refusals.values())) == jobs and len(refusals) == 1:
        return next(iter(refusals))
    lines = [f"No job was started: {sum(map(len, refusals.values()))} of {jobs} are refused."]
    for error, names in list(refusals.items())[:3]:
        lines += f"{listed(names[:3])}{f' and {len(names) - 3} more' * (len(names) > 3)}:", error
    return "\n".join(lines)
