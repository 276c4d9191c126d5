"""Runs a sweep's jobs on this machine, one after another."""

from collections.abc import Sequence

from meshmoe.launch.rank import RankFailure
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.run.attempt import attempt, check_folder
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.sweep.entry import Entry


class Local:
    def check(self, entry: Entry, config: RunConfig) -> None:
        from meshmoe.trainer.engine.memory import require_room

        corpus = open_corpus(config)
        entry.job = job = prepare_job(config, corpus)
        require_room(job, job.layout.world_size)
        entry.expect(check_folder(job, corpus), sets_precision=config.precision != "auto")

    def run(self, entries: Sequence[Entry]) -> None:
        for number, entry in enumerate(entries, 1):
            assert entry.job is not None
            print(f"\njob {number} of {len(entries)}: {entry.name}", flush=True)
            entry.state = "stopped"
            try:
                # Apart, so that a crash costs one job, and none inherits another's memory.
                ending = attempt(entry.job, apart=True)
            except RankFailure as failure:
                entry.fail(str(failure))
                continue
            entry.collect()
            if ending.stop_signal:
                raise SystemExit(128 + ending.stop_signal)
