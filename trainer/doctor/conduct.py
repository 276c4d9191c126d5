"""Rank 0 calls the roll, orders the checks, and reports each as its results come in."""

import time
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks import collectives, suite
from meshmoe.trainer.checks.devices import versions
from meshmoe.trainer.checks.result import Result, combined
from meshmoe.trainer.doctor import slow
from meshmoe.trainer.doctor.board import Board, Place
from meshmoe.trainer.doctor.examine import LINKS, Settings, joint_tasks
from meshmoe.trainer.doctor.report import Report

_SECONDS_TO_LEAVE = 10.0
# A rank that dies makes its peers fail, and one that fails makes them hang.
_CAUSE_FIRST = "crashed", "untried", "wrong", "failed", "hung"


class Conductor:
    def __init__(self, rank: Rank, place: Place, settings: Settings, path: Path | None) -> None:
        self._rank, self._settings, self._path = rank, settings, path
        self._board, self._started = Board(place, settings.seconds), time.monotonic()
        self._report = Report(versions(), settings.device_type, settings.precision, rank.world_size)
        self._present: list[int] = []

    def run(self) -> bool:
        """Return whether every check has passed."""
        self._call_the_roll()
        self._check_kernels()
        self._check_together()
        self._board.post("over", 0, True)
        self._report.finished = True
        self._say(*self._report.summary())
        self._board.gather("left", self._present, _SECONDS_TO_LEAVE)  # the store may go with us
        return not self._report.failed

    def _say(self, *lines: str) -> None:
        """Keep the file up to date too: a launcher may end this rank at any time."""
        print(*lines, sep="\n", flush=True)
        self._report.seconds = time.monotonic() - self._started
        self._report.write(self._path)

    def _call_the_roll(self) -> None:
        report, settings, everyone = self._report, self._settings, range(self._rank.world_size)
        report.ranks = self._board.gather("here", everyone, settings.seconds)
        self._present = [
            rank for rank, one in report.ranks.items() if one["device_type"] == settings.device_type
        ]
        self._say(*report.heading())
        host, port = self._board.place.address
        if absent := set(everyone) - report.ranks.keys():
            message = (
                f"absent after {settings.seconds:g} s: not started, or no way to {host}:{port}"
            )
            self._say(report.add("ranks/present", Result("hung", message=message), absent))
        elif len(everyone) > 1:
            self._say(report.add("ranks/present", Result("passed", 0.0, 0.0)))
        if others := report.ranks.keys() - set(self._present):
            result = Result("failed", message=f"not on {settings.device_type}, as rank 0 is")
            self._say(report.add("ranks/devices", result, others))

    def _share_out(self, names: list[str]) -> dict[int, list[str]]:
        """Every GPU makes every check. A node's CPU ranks share them, but each times a matmul."""
        if self._settings.device_type != "cpu":
            return dict.fromkeys(self._present, names)
        shared, shares = [name for name in names if name != suite.MATMUL], {}
        nodes = {rank: self._report.ranks[rank]["node"] for rank in self._present}
        for rank, node in nodes.items():
            peers = [other for other in nodes if nodes[other] == node]
            shares[rank] = [suite.MATMUL, *shared[peers.index(rank) :: len(peers)]]
        return shares

    def _check_kernels(self) -> None:
        settings, report = self._settings, self._report
        checks, report.skipped = suite.kernel_checks(settings.device_type, settings.precision)
        shares = self._share_out(list(checks))
        orders = {"settings": asdict(settings), "node_size": self._rank.local_size}
        self._board.post("orders", 0, orders | {"checks": shares})
        for name in checks:
            if not (ranks := [rank for rank in self._present if name in shares[rank]]):
                report.skipped[name] = "its rank no longer answers"
                continue
            results, rate = self._results(name, ranks), ""
            if all(one.outcome == "skipped" for one in results.values()):
                report.skipped[name] = results[ranks[0]].message
                continue
            results = {rank: one for rank, one in results.items() if one.outcome != "skipped"}
            times = {rank: one.seconds for rank, one in results.items() if one.seconds}
            if name == suite.MATMUL and times:
                flops = 2 * suite.matmul_case(settings.device_type).size ** 3
                rate = f"{flops / max(times.values()) / 1e12:.3g} TFLOP/s"
                devices = {rank: report.ranks[rank]["device"] for rank in times}
                self._note_slow([*slow.slow_devices(times, devices, settings.device_type)])
            self._record(name, results, rate)

    def _check_together(self) -> None:
        rank, settings, report = self._rank, self._settings, self._report
        obstacle = "not all ranks are there" if len(self._present) < rank.world_size else None
        if rank.world_size == 1:
            report.skipped["collective"] = "there is one rank"
        for name in joint_tasks(rank, self._board.place, settings, rank.local_size):
            self._board.post(f"go/{name}", 0, obstacle is None)
            if obstacle:
                report.skipped[name] = obstacle
                continue
            results, rate = self._results(name, self._present), ""
            kind, result = name.partition("/")[2], combined([*results.values()])
            if kind in collectives.COLLECTIVES and result.seconds:
                sent = collectives.bus_bytes(kind, rank.world_size, settings.device_type)
                rate = f"{sent / result.seconds / 1e9:.3g} GB/s"
            if name == LINKS and result.passed:
                self._judge_links()
            self._record(name, results, rate, joint=True)
            if {one.outcome for one in results.values()} - {"passed", "wrong"}:
                obstacle = f"{name} has ended the process group"

    def _results(self, name: str, ranks: Collection[int]) -> dict[int, Result]:
        posted = self._board.gather(f"result/{name}", ranks, self._settings.patience)
        silent = [rank for rank in ranks if rank not in posted]
        self._present = [rank for rank in self._present if rank not in silent]
        lost = Result("crashed", message="no longer answers: it is stopped, or has lost its node")
        return {rank: Result(**one) for rank, one in posted.items()} | dict.fromkeys(silent, lost)

    def _record(
        self, name: str, results: dict[int, Result], rate: str, *, joint: bool = False
    ) -> None:
        outcomes = {one.outcome for one in results.values()}
        cause = next((outcome for outcome in _CAUSE_FIRST if outcome in outcomes), None)
        culprits = [rank for rank, one in results.items() if one.outcome == cause]
        if joint and cause == "hung":
            culprits = self._laggards() or culprits
        if joint and culprits and results[culprits[0]].passed:
            results[culprits[0]] = Result("hung", message="the others wait for it")
        result = results[culprits[0]] if culprits else combined([*results.values()])
        self._say(self._report.add(name, result, culprits, rate))

    def _laggards(self) -> list[int]:
        posted = self._board.gather(collectives.BEGUN, self._present, 0)
        begun = {rank: posted.get(rank, -1) for rank in self._present}
        return [rank for rank, count in begun.items() if count < max(begun.values())]

    def _judge_links(self) -> None:
        posted = self._board.gather("links", self._present, 0)
        times = {rank: {int(peer): t for peer, t in own.items()} for rank, own in posted.items()}
        for rank, own in times.items():
            self._report.ranks[rank]["link_seconds"] = own
        nodes = {rank: about["node"] for rank, about in self._report.ranks.items()}
        self._note_slow([*slow.slow_links(times, nodes)])

    def _note_slow(self, found: list[tuple[list[int], str]]) -> None:
        self._report.slow += ({"ranks": ranks, "message": message} for ranks, message in found)
