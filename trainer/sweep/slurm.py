"""Submits a sweep's jobs to SLURM."""

import contextlib
import functools
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshmoe.launch.slurm import queue
from meshmoe.launch.slurm.snapshot import Snapshot
from meshmoe.launch.slurm.submit import Batch, Submitted
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import to_plain
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.run.attempt import check_folder
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.run.slurm_task import run_submitted
from meshmoe.trainer.sweep.entry import Entry
from meshmoe.trainer.sweep.follow import follow, what_ended
from meshmoe.trainer.sweep.resources import Request, request


def _last_submitted(folder: Path) -> Submitted | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Submitted(**json.loads((folder / run_folder.SUBMITTED).read_bytes()))
    return None


class Slurm:
    def __init__(self, sweep: Path) -> None:
        if set("%\\\n") & set(str(sweep)):
            raise UserError(f"run_dir: SLURM cannot log to {sweep}, which has a % or a \\ in it.")
        self._sweep, self._folder = sweep, sweep / "slurm"
        self._snapshot = Snapshot(self._folder)
        self._requests: dict[Path, Request] = {}
        self._submitted: dict[Path, Submitted] = {}
        self._settings: list[SlurmConfig] = []

    @property
    def dry_run(self) -> bool:
        return any(settings.dry_run for settings in self._settings)

    @property
    def waits(self) -> bool:
        return not self.dry_run and all(settings.wait for settings in self._settings)

    def check(self, entry: Entry, config: RunConfig, settings: SlurmConfig) -> None:
        self._settings.append(settings)
        asked, corpus = request(config, settings, self._sweep.name), open_corpus(config)
        entry.job = job = prepare_job(asked.config, corpus, asked.allocation)
        # Once the job has a checkpoint, the same command comes with these filled in.
        train = replace(config.train, steps=job.steps, tokens=None, epochs=None)
        asked = asked._replace(config=replace(asked.config, model=job.config.model, train=train))
        self._requests[entry.folder] = asked
        if config.model.has_own_code:
            self._snapshot.add_users_modules()
        earlier = None if self.dry_run else _last_submitted(entry.folder)
        if earlier and self._status(earlier).active:
            if earlier.digest != asked.digest:
                raise UserError(
                    f"Job {earlier.job_id} is in the queue for {entry.folder}, with other settings "
                    f"than these. Run `scancel {earlier.job_id}` first, or choose another run_dir."
                )
            entry.state, self._submitted[entry.folder] = "queued", earlier
        else:
            entry.expect(check_folder(job, corpus), sets_precision=config.precision != "auto")

    @functools.cached_property
    def _queue(self) -> dict[str, queue.Status]:
        return queue.my_jobs()

    def _status(self, job: Submitted) -> queue.Status:
        return self._queue.get(job.job_id, queue.FORGOTTEN)

    def run(self, entries: Sequence[Entry]) -> None:
        arrays: dict[str, list[Entry]] = {}
        for entry in entries:
            if entry.state == "queued":
                self._announce("in queue", entry)
                continue
            if not self.dry_run and (earlier := _last_submitted(entry.folder)):
                cause = what_ended(earlier, self._status(earlier))
                print(f"warning: {entry.name} is submitted again, after: {cause}", file=sys.stderr)
            arrays.setdefault(repr(self._requests[entry.folder].parameters), []).append(entry)
        if self.dry_run:
            for array in arrays.values():
                print(f"# For {', '.join(entry.name for entry in array)}. Nothing was submitted.")
                print(self._batch(array).script(len(array)))
            return
        self._submit(list(arrays.values()))
        if self.waits:
            follow([(entry, self._submitted[entry.folder]) for entry in entries])

    def _submit(self, arrays: list[list[Entry]]) -> None:
        """An array's jobs all ask for the same, so a sweep over world sizes needs several."""
        for array in arrays:  # before anything is written, or any of them is in the queue
            self._batch(array).check(len(array))
        cap = min(settings.array_parallelism for settings in self._settings)
        in_turn, after = sum(map(len, arrays)) > cap, None
        for array in arrays:
            with run_folder.writing_to(self._sweep):
                self._snapshot.write()
                for entry in array:
                    run_folder.create(str(entry.folder))
                arguments = [self._argument(entry) for entry in array]
                jobs = self._batch(array, after).submit(run_submitted, arguments)
                for entry, job in zip(array, jobs, strict=True):
                    entry.state, self._submitted[entry.folder] = "queued", job
                    self._announce("submitted", entry)
                    kept = job._replace(digest=self._requests[entry.folder].digest)
                    record = json.dumps(kept._asdict()).encode() + b"\n"
                    run_folder.replace_file(entry.folder / run_folder.SUBMITTED, record)
            after = jobs[0].job_id.partition("_")[0] if in_turn else None

    def _batch(self, array: list[Entry], after: str | None = None) -> Batch:
        parameters = dict(self._requests[array[0].folder].parameters)
        if after is not None:  # each array has a cap of its own, and together they would pass it
            flags = parameters["additional_parameters"]
            waits = filter(None, [flags.get("dependency"), f"afterany:{after}"])
            parameters["additional_parameters"] = flags | {"dependency": ",".join(map(str, waits))}
        return Batch(self._folder, self._snapshot.folder, parameters)

    def _argument(self, entry: Entry) -> dict[str, Any]:
        config = to_plain(self._requests[entry.folder].config)
        return {"config": config, "working_folder": str(Path.cwd())}

    def _announce(self, verb: str, entry: Entry) -> None:
        job = self._submitted[entry.folder]
        nodes, ranks, device = self._requests[entry.folder].allocation
        print(f"{verb:<9} job {job.job_id}: {entry.name}, {nodes} x {ranks} ranks on {device}")
        print(f"{'':<9} log {job.log}", flush=True)
