"""Resolves each `auto` from all ranks' trials: the fastest kernel that is right on every GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from meshmoe.trainer.checks import cache, candidates
from meshmoe.trainer.checks.result import Result, combined, milliseconds
from meshmoe.trainer.checks.trials import Trials, open_workloads
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.errors import UserError

_NOT_EVERYWHERE = Result("untried", message="another node cannot run it")


def choose_kernels(job: Job, own: Trials) -> Job:
    """A collective. Each rank draws the same conclusion from the same results."""
    if job.device_type == "cpu":
        return job
    everyone: list[Any] = [(job, own)]
    if dist.is_initialized():
        everyone = [None] * dist.get_world_size()
        # Nodes may differ in what `precision=auto` means on them; the first one decides.
        dist.all_gather_object(everyone, (job if dist.get_rank() == 0 else None, own))
    return resolved(everyone[0][0], [trials for _, trials in everyone])


def resolved(job: Job, trials: Sequence[Trials]) -> Job:
    chosen, lines = {}, list[str]()
    for key in open_workloads(job):
        results = _on_every_gpu(key, sorted(job.precisions), trials)
        slow = {kernel for one in trials for of, kernel in one.last_resorts if of == key}
        chosen[key] = _choose(key, results, slow)
        lines += _describe(key, chosen[key], results, slow)
    if lines:
        when = "remembered" if all(one.remembered for one in trials) else "tried now, and kept"
        lines.insert(0, f"kernels  the fastest that are right; {when} in {cache.folder()}")
    config = candidates.with_plain_kernels(job.config)
    return replace(job, config=candidates.with_settings(config, chosen), kernel_lines=tuple(lines))


def _on_every_gpu(key: str, precisions: list[str], trials: Sequence[Trials]) -> dict[str, Result]:
    """Return each kernel's worst result. The slowest GPU sets the pace of all."""
    reports = [
        one.results[key] if one.precisions == precisions else {}
        for one in trials
        if key in one.results
    ]
    kernels = dict.fromkeys(kernel for report in reports for kernel in report)
    return {
        kernel: combined([report.get(kernel, _NOT_EVERYWHERE) for report in reports])
        for kernel in kernels
    }


def _choose(key: str, results: dict[str, Result], last_resorts: set[str]) -> str:
    if right := [kernel for kernel, result in results.items() if result.passed]:
        return min(right, key=lambda kernel: (kernel in last_resorts, results[kernel].seconds))
    plain = results.get(candidates.plain(key), _NOT_EVERYWHERE)
    if key == candidates.BACKEND and plain.outcome != "untried":
        return "reference"
    # Left open, attention takes the first fused kernel that torch accepts, which may be any.
    fallback = "auto" if key == "kernels.attention" else candidates.plain(key)
    for kernel, result in results.items():
        if result.outcome == "wrong" and fallback in ("auto", kernel):
            raise UserError(
                f"{key}=auto finds no kernel that is right on this GPU. With {kernel}, "
                f"{result.message}. Run `meshmoe doctor`, or name a kernel to run it unchecked."
            )
    return fallback


def _describe(
    key: str, choice: str, results: dict[str, Result], last_resorts: set[str]
) -> Iterator[str]:
    times = {kernel: one.seconds or 0.0 for kernel, one in results.items() if one.passed}
    shown = [
        f"{kernel} {milliseconds(times[kernel])}"
        for kernel in sorted(times, key=times.__getitem__)
        if kernel == choice or kernel not in last_resorts
    ]
    yield f"  {f'{key}={choice}':<33} {', '.join(shown) or 'unchecked: no candidate has passed'}"
    for kernel, result in results.items():
        if result.outcome not in ("passed", "skipped"):
            yield f"    {kernel} is ruled out ({result.outcome}): {result.message}"
