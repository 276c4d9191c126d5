"""Runs a job for a few real steps, and measures its speed and its peak tensor memory."""

import contextlib
import statistics
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks.selection import choose_kernels, try_kernels
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.engine.out_of_memory import explaining_out_of_memory
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.parallel.world import broadcast_object, init_distributed, make_watchdog
from meshmoe.trainer.planner.probe.tracer import Tracer

_WARM_UP, _LEAST_STEPS, _MOST_STEPS, _ENOUGH_SECONDS = 2, 3, 50, 3.0


class Measured(NamedTuple):
    tokens_per_second: float
    peak_memory_bytes: int  # of the fullest rank's tensors
    sent_bytes: int | None  # in a step, by the rank that sends most; counted on a CPU only


def measure(job: Job) -> Measured:
    """Measure a job in new processes, so that nothing is left of it if it fails."""
    return run_on_ranks(partial(_on_a_rank, job), job, isolated=True)


def _on_a_rank(job: Job, rank: Rank) -> Measured:
    if job.device_type == "cpu":
        keep_freed_memory()
    timeout = job.config.parallel.timeout_seconds
    trials = try_kernels(job, rank)
    with init_distributed(rank, job.device_type, timeout) as device:
        job = choose_kernels(job, trials)
        with make_watchdog(rank, timeout), explaining_out_of_memory(job, device):
            return take_steps(job, device)


class Trial:
    """A warmed-up run whose steps are timed one by one. Every rank must make the same calls.

    A CPU's allocator records no peak, so there the warm-up runs under a `Tracer`.
    """

    def __init__(self, job: Job, device: torch.device, warm_up: int = _WARM_UP) -> None:
        config, tracer, on_cpu = job.config, Tracer(), device.type == "cpu"
        self._tokens = config.train.global_batch_size * config.train.seq_length
        config = replace(config, train=replace(config.train, log_every=1, batch_size_ramp=[]))
        job = replace(job, config=config, steps=max(job.steps, _MOST_STEPS))
        corpus = open_corpus(config)
        with tracer.watching() if on_cpu else contextlib.nullcontext():
            self._steps = train(build(job, device, corpus))
            tracer.peak = tracer.held  # initialising the weights is no part of a step
            for _ in range(warm_up):
                tracer.sent.clear()
                self._latest = next(self._steps)
        most = torch.tensor([tracer.peak, tracer.sent.total()], device=device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        self._traced = most.tolist() if on_cpu else None
        self._times: list[float] = []

    def step(self) -> float:
        """Take a step, and return its seconds."""
        dist.barrier()
        started = time.perf_counter()
        self._latest = next(self._steps)
        self._times.append(time.perf_counter() - started)
        return self._times[-1]

    def result(self) -> Measured:
        self._steps.close()
        peak, sent = self._traced or (self._latest.outcome.totals.peak_memory_bytes, None)
        return Measured(self._tokens / statistics.median(self._times), peak, sent)


def take_steps(job: Job, device: torch.device, seconds: float = _ENOUGH_SECONDS) -> Measured:
    """Time steps for about so many seconds, on ranks that have already joined."""
    trial = Trial(job, device)
    count = broadcast_object(int(seconds / trial.step()))
    for _ in range(min(max(count, _LEAST_STEPS), _MOST_STEPS - _WARM_UP) - 1):
        trial.step()
    return trial.result()
