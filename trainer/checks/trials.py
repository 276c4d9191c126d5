"""Tries the candidates for each `auto` on a rank's GPU, at the run's shape.

It comes before the rank joins the others or opens its GPU. So the trial has all of the GPU's
memory, works where a GPU takes only one process, and no hang watchdog is running yet.
"""

import itertools
import math
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import torch

from meshmoe.launch.launcher import LEAST_TIME_TO_MEET
from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks import cache, candidates
from meshmoe.trainer.checks.check import KernelCheck
from meshmoe.trainer.checks.devices import device_of
from meshmoe.trainer.checks.result import Result, combined
from meshmoe.trainer.checks.shapes import Workload, workloads
from meshmoe.trainer.checks.worker import Worker
from meshmoe.trainer.config.job import Job

_SECONDS_A_CHECK = 120.0  # with its compilation
# Ranks that remember their results wait for those that do not.
_SECONDS_FOR_ALL = 0.8 * LEAST_TIME_TO_MEET.total_seconds()


class Trials(NamedTuple):
    """One rank's."""

    precisions: list[str]
    results: dict[str, dict[str, Result]]  # by config key and kernel
    last_resorts: set[tuple[str, str]]  # keys and kernels that are checked, but are no candidates
    remembered: bool = True


def open_workloads(job: Job) -> dict[str, Workload]:
    """Return those of the keys that are `auto`, if there is anything to choose."""
    if job.device_type == "cpu":
        return {}
    settings = candidates.settings(job.config)
    return {key: one for key, one in workloads(job).items() if settings[key] == "auto"}


def _own_keys(keys: list[str], rank: Rank, device_type: str) -> list[str]:
    """A node's ranks share the operations out, if they see that their GPUs are of one kind."""
    shown = range(torch.get_device_module(device_type).device_count())
    kinds = {cache.describe(torch.device(device_type, index)) for index in shown}
    if len(shown) < rank.local_size or len(kinds) > 1:
        return keys
    return keys[rank.local_index :: rank.local_size]


def _one_kernel(device: torch.device, precisions: list[str]) -> bool:
    """Anywhere else, `F.grouped_mm` loops over the experts and makes the host wait."""
    major = torch.get_device_module(device).get_device_properties(device.index).major
    return precisions == ["bf16"] and major in (9, 10)


def try_kernels(job: Job, rank: Rank) -> Trials:
    precisions, open_keys = sorted(job.precisions), open_workloads(job)
    if not open_keys:
        return Trials(precisions, {}, set())
    device, results, remembered = device_of(rank, job.device_type), {}, True
    deadline = time.monotonic() + (_SECONDS_FOR_ALL if rank.world_size > 1 else math.inf)
    with Worker(rank, job.device_type) as worker:
        for key in _own_keys(list(open_keys), rank, job.device_type):
            kernels = [
                kernel
                for kernel in candidates.KERNELS[key]
                if kernel != "reference"
                and not candidates.obstacle(kernel, job.device_type, precisions)
            ]
            entry = cache.Entry(device, precisions, repr(open_keys[key]))
            known = entry.read()
            if new := [kernel for kernel in kernels if kernel not in known]:
                if remembered and rank.index == 0:
                    print("Trying the kernels on this GPU, once.", file=sys.stderr, flush=True)
                known |= _try(worker, new, open_keys[key], precisions, deadline)
                entry.write(known)
                remembered = False
            results[key] = {kernel: known[kernel] for kernel in kernels}
    last_resorts = set() if _one_kernel(device, precisions) else {(candidates.BACKEND, "fused")}
    return Trials(precisions, results, last_resorts, remembered)


def _try(
    worker: Worker, kernels: list[str], workload: Workload, precisions: list[str], deadline: float
) -> dict[str, Result]:
    """Go case by case, so that each reference is computed once."""
    results = dict.fromkeys(kernels, Result("passed", seconds=0.0))
    calls = sum(count for _, count in workload) * len(precisions)
    for precision, (case, count) in itertools.product(precisions, workload):
        for kernel, so_far in results.items():
            if not so_far.passed:
                continue
            check = KernelCheck(case, kernel, precision, timed=count > 0)  # type: ignore[arg-type]
            seconds = min(_SECONDS_A_CHECK, deadline - time.monotonic())
            result = worker.run(check, seconds) if seconds > 0 else Result("hung")
            if result.outcome == "hung" and seconds < _SECONDS_A_CHECK:
                result = Result("untried", message="the other ranks could wait no longer")
            mean = (so_far.seconds or 0.0) + (result.seconds or 0.0) * count / calls
            result = combined([so_far, result])
            results[kernel] = replace(result, seconds=mean if result.passed else None)
    return results
