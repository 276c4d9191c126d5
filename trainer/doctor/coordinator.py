"""The doctor's coordinator, which runs on rank 0 beside that rank's agent.

It finds out which ranks are present, assigns the kernel checks, starts the collective checks one by
one, and reports each result as it arrives. When a check fails, it names the ranks at fault.
"""

import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path

from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks.devices import versions
from meshmoe.trainer.checks.result import Result, combined
from meshmoe.trainer.doctor import collectives, stragglers, suite
from meshmoe.trainer.doctor.agent import LINKS, Settings, collective_tasks
from meshmoe.trainer.doctor.report import Report
from meshmoe.trainer.doctor.store import StoreClient, StoreLocation

logger = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 10.0
# A rank that dies makes its peers fail, and one that fails makes them hang.
_ROOT_CAUSE_ORDER = "crashed", "untried", "wrong", "failed", "hung"


class Coordinator:
    """Drives one run of the doctor. `path` is the JSON report, if one is wanted."""

    def __init__(
        self, rank: Rank, location: StoreLocation, settings: Settings, path: Path | None
    ) -> None:
        self._rank, self._settings, self._path = rank, settings, path
        self._store, self._started = StoreClient(location, settings.seconds), time.monotonic()
        self._report = Report(versions(), settings.device_type, settings.precision, rank.world_size)
        self._present: list[int] = []

    def run(self) -> bool:
        """Run all checks, and return whether every one has passed."""
        self._find_ranks()
        self._check_kernels()
        self._check_collectives()
        self._store.post("finished", 0, True)
        self._report.finished = True
        self._log(*self._report.summary())
        self._store.gather("exited", self._present, _SECONDS_TO_EXIT)  # we may host the store
        return not self._report.failed

    def _log(self, *lines: str) -> None:
        """Show lines, and rewrite the JSON report: a launcher may kill this rank at any time."""
        logger.info("\n".join(lines))
        self._report.seconds = time.monotonic() - self._started
        self._report.write(self._path)

    def _find_ranks(self) -> None:
        report, settings, all_ranks = self._report, self._settings, range(self._rank.world_size)
        report.ranks = self._store.gather("present", all_ranks, settings.seconds)
        self._present = [
            rank
            for rank, about in report.ranks.items()
            if about["device_type"] == settings.device_type
        ]
        self._log(*report.heading())
        host, port = self._store.location.address
        if absent := set(all_ranks) - report.ranks.keys():
            message = (
                f"absent after {settings.seconds:g} s: not started, or no way to {host}:{port}"
            )
            self._log(report.add("ranks/present", Result("hung", message=message), absent))
        elif len(all_ranks) > 1:
            self._log(report.add("ranks/present", Result("passed", 0.0, 0.0)))
        if others := report.ranks.keys() - set(self._present):
            result = Result("failed", message=f"not on {settings.device_type}, as rank 0 is")
            self._log(report.add("ranks/devices", result, others))

    def _assign(self, names: list[str]) -> dict[int, list[str]]:
        """Return each rank's kernel checks.

        Every GPU runs every check. A node's CPU ranks divide them up, but each times a matmul.
        """
        if self._settings.device_type != "cpu":
            return dict.fromkeys(self._present, names)
        divided, assigned = [name for name in names if name != suite.MATMUL], {}
        nodes = {rank: self._report.ranks[rank]["node"] for rank in self._present}
        for rank, node in nodes.items():
            peers = [other for other in nodes if nodes[other] == node]
            assigned[rank] = [suite.MATMUL, *divided[peers.index(rank) :: len(peers)]]
        return assigned

    def _check_kernels(self) -> None:
        settings, report = self._settings, self._report
        checks, report.skipped = suite.kernel_checks(settings.device_type, settings.precision)
        assigned = self._assign(list(checks))
        assignment = {"settings": asdict(settings), "node_size": self._rank.local_size}
        self._store.post("assignment", 0, assignment | {"checks": assigned})
        for name in checks:
            ranks = [rank for rank in self._present if name in assigned[rank]]
            if not ranks:
                report.skipped[name] = "its rank no longer answers"
                continue
            results, rate = self._results(name, ranks), ""
            if all(result.outcome == "skipped" for result in results.values()):
                report.skipped[name] = results[ranks[0]].message
                continue
            results = {
                rank: result for rank, result in results.items() if result.outcome != "skipped"
            }
            times = {rank: result.seconds for rank, result in results.items() if result.seconds}
            if name == suite.MATMUL and times:
                flops = 2 * suite.matmul_case(settings.device_type).size ** 3
                rate = f"{flops / max(times.values()) / 1e12:.3g} TFLOP/s"
                devices = {rank: report.ranks[rank]["device"] for rank in times}
                slow = stragglers.slow_devices(times, devices, settings.device_type)
                self._record_stragglers(slow)
            self._record(name, results, rate)

    def _check_collectives(self) -> None:
        rank, settings, report = self._rank, self._settings, self._report
        obstacle = "not all ranks are there" if len(self._present) < rank.world_size else None
        if rank.world_size == 1:
            report.skipped["collective"] = "there is one rank"
        for name in collective_tasks(rank, self._store.location, settings, rank.local_size):
            self._store.post(f"go/{name}", 0, obstacle is None)
            if obstacle:
                report.skipped[name] = obstacle
                continue
            results, rate = self._results(name, self._present), ""
            kind, result = name.partition("/")[2], combined([*results.values()])
            if kind in collectives.COLLECTIVES and result.seconds:
                sent = collectives.bus_bytes(kind, rank.world_size, settings.device_type)
                rate = f"{sent / result.seconds / 1e9:.3g} GB/s"
            if name == LINKS and result.passed:
                self._find_slow_links()
            self._record(name, results, rate, collective=True)
            if {rank_result.outcome for rank_result in results.values()} - {"passed", "wrong"}:
                obstacle = f"{name} has ended the process group"

    def _results(self, name: str, ranks: Collection[int]) -> dict[int, Result]:
        """Wait for these ranks' results. A rank that stays silent gets no further checks."""
        posted = self._store.gather(f"result/{name}", ranks, self._settings.result_timeout)
        silent = [rank for rank in ranks if rank not in posted]
        self._present = [rank for rank in self._present if rank not in silent]
        lost = Result("crashed", message="no longer answers: it is stopped, or has lost its node")
        results = {rank: Result(**fields) for rank, fields in posted.items()}
        return results | dict.fromkeys(silent, lost)

    def _record(
        self, name: str, results: dict[int, Result], rate: str, *, collective: bool = False
    ) -> None:
        """Report a check, blaming the ranks whose outcome is most likely the root cause."""
        outcomes = {rank_result.outcome for rank_result in results.values()}
        cause = next((outcome for outcome in _ROOT_CAUSE_ORDER if outcome in outcomes), None)
        culprits = [rank for rank, rank_result in results.items() if rank_result.outcome == cause]
        if collective and cause == "hung":
            culprits = self._lagging_ranks() or culprits
        if collective and culprits and results[culprits[0]].passed:
            results[culprits[0]] = Result("hung", message="the others wait for it")
        result = results[culprits[0]] if culprits else combined([*results.values()])
        self._log(self._report.add(name, result, culprits, rate))

    def _lagging_ranks(self) -> list[int]:
        """Return the ranks that have started fewer collectives than the others."""
        posted = self._store.gather(collectives.PROGRESS_TOPIC, self._present, 0)
        started = {rank: posted.get(rank, -1) for rank in self._present}
        return [rank for rank, count in started.items() if count < max(started.values())]

    def _find_slow_links(self) -> None:
        posted = self._store.gather("links", self._present, 0)
        times = {
            rank: {int(peer): t for peer, t in links.items()} for rank, links in posted.items()
        }
        for rank, links in times.items():
            self._report.ranks[rank]["link_seconds"] = links
        nodes = {rank: about["node"] for rank, about in self._report.ranks.items()}
        self._record_stragglers(stragglers.slow_links(times, nodes))

    def _record_stragglers(self, found: Iterable[tuple[list[int], str]]) -> None:
        self._report.slow += ({"ranks": ranks, "message": message} for ranks, message in found)
