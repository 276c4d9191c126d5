"""Resolves each kernel key that is `auto` to the fastest kernel that is correct on every GPU.

It has two phases:

- `try_kernels` checks and times the candidates on a rank's GPU, at the run's shapes. It runs before
  the rank joins the process group or creates a CUDA context. So the trial has all of the GPU's
  memory, works on GPUs in exclusive-process mode, and cannot trip the hang watchdog.
- `choose_kernels` all-gathers the results, and every rank makes the same choice from them.
"""

import itertools
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from meshmoe.launch.launcher import MIN_RENDEZVOUS_TIMEOUT
from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks import cache, candidates
from meshmoe.trainer.checks.check import KernelCheck
from meshmoe.trainer.checks.devices import device_of
from meshmoe.trainer.checks.result import Result, combined, milliseconds
from meshmoe.trainer.checks.worker import Worker
from meshmoe.trainer.checks.workloads import Workload, workloads
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.errors import UserError

logger = logging.getLogger(__name__)

_SECONDS_PER_CHECK = 120.0  # with its compilation
# Ranks with cached results wait at the rendezvous for the others, and must not time out there.
_SECONDS_FOR_ALL_CHECKS = 0.8 * MIN_RENDEZVOUS_TIMEOUT.total_seconds()
_NOT_EVERYWHERE = Result("untried", message="another node cannot run it")


class Trials(NamedTuple):
    """The results of one rank's kernel trials."""

    precisions: list[str]
    results: dict[str, dict[str, Result]]  # by config key and kernel
    last_resorts: set[tuple[str, str]]  # (key, kernel): chosen only if no other kernel passes
    cached: bool = True  # whether all results came from the cache


def auto_workloads(job: Job) -> dict[str, Workload]:
    """Return the workloads of the keys that are `auto`. On a CPU there is nothing to choose."""
    if job.device_type == "cpu":
        return {}
    settings = candidates.settings(job.config)
    return {key: workload for key, workload in workloads(job).items() if settings[key] == "auto"}


def _local_keys(keys: list[str], rank: Rank, device_type: str) -> list[str]:
    """Return the keys that this rank tries. A node with identical GPUs divides them up."""
    visible = range(torch.get_device_module(device_type).device_count())
    kinds = {cache.describe(torch.device(device_type, index)) for index in visible}
    if len(visible) < rank.local_size or len(kinds) > 1:
        return keys
    return keys[rank.local_index :: rank.local_size]


def _has_grouped_mm_kernel(device: torch.device, precisions: list[str]) -> bool:
    """Return whether `F.grouped_mm` is one kernel here, and not a loop with a host sync."""
    major = torch.get_device_module(device).get_device_properties(device.index).major
    return precisions == ["bf16"] and major in (9, 10)


def try_kernels(job: Job, rank: Rank) -> Trials:
    """Check and time the candidates for each `auto` key, unless their results are cached."""
    precisions, by_key = sorted(job.precisions), auto_workloads(job)
    if not by_key:
        return Trials(precisions, {}, set())
    device = device_of(rank, job.device_type)
    deadline = time.monotonic() + _SECONDS_FOR_ALL_CHECKS if rank.world_size > 1 else math.inf
    results, cached = {}, True
    with Worker(rank, job.device_type) as worker:
        for key in _local_keys(list(by_key), rank, job.device_type):
            kernels = [
                kernel
                for kernel in candidates.KERNELS[key]
                if kernel != "reference"
                and not candidates.key_obstacle(key, kernel, job.device_type, precisions)
            ]
            entry = cache.Entry(device, precisions, repr(by_key[key]))
            known = entry.read()
            untried = [kernel for kernel in kernels if kernel not in known]
            if untried:
                if cached and rank.index == 0:
                    logger.info("Trying the kernels on this GPU, once.")
                known |= _try_workload(worker, untried, by_key[key], precisions, deadline)
                entry.write(known)
                cached = False
            results[key] = {kernel: known[kernel] for kernel in kernels}
    last_resorts = {(candidates.FP8, "emulated")}
    if not _has_grouped_mm_kernel(device, precisions):
        last_resorts.add((candidates.BACKEND, "fused"))
    return Trials(precisions, results, last_resorts, cached)


def _try_workload(
    worker: Worker, kernels: list[str], workload: Workload, precisions: list[str], deadline: float
) -> dict[str, Result]:
    """Return each kernel's worst result over the workload, with its weighted mean time.

    The outer loop is over the cases, so that the worker computes each reference only once.
    """
    results = dict.fromkeys(kernels, Result("passed", seconds=0.0))
    calls = sum(count for _, count in workload) * len(precisions)
    for precision, (case, count) in itertools.product(precisions, workload):
        for kernel, so_far in results.items():
            if not so_far.passed:
                continue
            check = KernelCheck(case, kernel, precision, timed=count > 0)  # type: ignore[arg-type]
            seconds = min(_SECONDS_PER_CHECK, deadline - time.monotonic())
            result = worker.run(check, seconds) if seconds > 0 else Result("hung")
            if result.outcome == "hung" and seconds < _SECONDS_PER_CHECK:
                result = Result("untried", message="the other ranks could wait no longer")
            mean = (so_far.seconds or 0.0) + (result.seconds or 0.0) * count / calls
            result = combined([so_far, result])
            results[kernel] = replace(result, seconds=mean if result.passed else None)
    return results


def choose_kernels(job: Job, local_trials: Trials) -> Job:
    """Return the job with every `auto` resolved from all ranks' trials. This is a collective."""
    if job.device_type == "cpu":
        return job
    gathered: list[Any] = [(job, local_trials)]
    if dist.is_initialized():
        gathered = [None] * dist.get_world_size()
        # Nodes may differ in what `precision=auto` means on them; the first one decides.
        dist.all_gather_object(gathered, (job if dist.get_rank() == 0 else None, local_trials))
    return resolve_kernels(gathered[0][0], [trials for _, trials in gathered])


def resolve_kernels(job: Job, trials: Sequence[Trials]) -> Job:
    """Return the job with a kernel for every key, and the summary lines that explain the choice."""
    chosen, rows, exclusions = {}, [], []
    for key in auto_workloads(job):
        results = _on_every_gpu(key, sorted(job.precisions), trials)
        last_resorts = {
            kernel for trial in trials for its_key, kernel in trial.last_resorts if its_key == key
        }
        chosen[key] = _choose(key, results, last_resorts)
        rows.append((f"{key}={chosen[key]}", _timings(chosen[key], results, last_resorts)))
        exclusions.append(_exclusions(results))
    lines = []
    if rows:
        source = "remembered" if all(trial.cached for trial in trials) else "tried now, and kept"
        lines.append(f"kernels  the fastest that are correct; {source} in {cache.folder()}")
        for line, excluded in zip(table(rows, "ll"), exclusions, strict=True):
            lines += [f"  {line}", *excluded]
    config = candidates.with_settings(candidates.with_default_kernels(job.config), chosen)
    return replace(job, config=config, kernel_lines=tuple(lines))


def _on_every_gpu(key: str, precisions: list[str], trials: Sequence[Trials]) -> dict[str, Result]:
    """Return each kernel's worst result. The slowest GPU sets the pace of all."""
    reports = [
        trial.results[key] if trial.precisions == precisions else {}
        for trial in trials
        if key in trial.results
    ]
    kernels = dict.fromkeys(kernel for report in reports for kernel in report)
    return {
        kernel: combined([report.get(kernel, _NOT_EVERYWHERE) for report in reports])
        for kernel in kernels
    }


def _choose(key: str, results: dict[str, Result], last_resorts: set[str]) -> str:
    """Return the fastest kernel that passed, or a fallback that is not known to be wrong."""
    if correct := [kernel for kernel, result in results.items() if result.passed]:
        return min(correct, key=lambda kernel: (kernel in last_resorts, results[kernel].seconds))
    default_kernel = results.get(candidates.default_kernel(key), _NOT_EVERYWHERE)
    if key == candidates.BACKEND and default_kernel.outcome != "untried":
        return "reference"
    # Left at `auto`, attention takes the first fused kernel that torch accepts, which may be any.
    fallback = "auto" if key == "kernels.attention" else candidates.default_kernel(key)
    for kernel, result in results.items():
        if result.outcome == "wrong" and fallback in ("auto", kernel):
            raise UserError(
                f"{key}=auto finds no kernel that is right on this GPU. With {kernel}, "
                f"{result.message}. Run `meshmoe doctor`, or name a kernel to run it unchecked."
            )
    return fallback


def _timings(choice: str, results: dict[str, Result], last_resorts: set[str]) -> str:
    """List the kernels that passed with their times, fastest first."""
    times = {kernel: result.seconds or 0.0 for kernel, result in results.items() if result.passed}
    shown = [
        f"{kernel} {milliseconds(times[kernel])}"
        for kernel in sorted(times, key=times.__getitem__)
        if kernel == choice or kernel not in last_resorts
    ]
    return ", ".join(shown) or "unchecked: no candidate has passed"


def _exclusions(results: dict[str, Result]) -> list[str]:
    return [
        f"    {kernel} is ruled out ({result.outcome}): {result.message}"
        for kernel, result in results.items()
        if result.outcome not in ("passed", "skipped")
    ]
