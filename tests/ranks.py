"""Pools of real gloo ranks that stay up from one test to the next, to save their start-up."""

import gc
import logging
import logging.handlers
import multiprocessing
import os
import threading
import time
import traceback
from functools import partial
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshmoe import _logging
from meshmoe.launch.local import LocalRanks
from meshmoe.launch.rank import RankFailure
from meshmoe.trainer.engine.ranks import preload_for_ranks
from meshmoe.trainer.parallel.world import init_distributed


class _Sender(logging.handlers.QueueHandler):
    """Sends a rank's log records and results down one pipe, so that they arrive in order.

    The launcher's own pipe for records is read by another thread, which may lag into the next test.
    """

    def enqueue(self, message):
        with self.lock:
            self.queue.send(message)


def _serve(pipes, device_type, real_gpus, rank):
    """On a rank, run each function that the test sends, until it sends None."""
    if real_gpus and torch.cuda.device_count() < rank.world_size:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank.index}", NCCL_NET="Socket")
    pipe = pipes[rank.index]
    sender = _Sender(pipe)
    _logging.send_only_to(sender, logging.INFO)
    gc.freeze()
    with init_distributed(rank, device_type, 120):
        while (request := pipe.recv()) is not None:
            try:
                sender.enqueue((True, request()))
            except Exception:
                sender.enqueue((False, traceback.format_exc()))
                raise
            dist.barrier()
            _drop_groups()


def _drop_groups():
    """Destroy a test's process groups, each of which has a thread that polls even when idle."""
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    gc.collect()
    for one in gc.get_objects():
        if type(one) is DeviceMesh:  # which DTensor's caches keep
            getattr(one, "_pg_registry", {}).clear()
    gc.freeze()  # so that the next test's scan of all objects is short


class Pool:
    """A fixed number of ranks, whose parent is a thread of the test process."""

    def __init__(self, size, device_type, real_gpus):
        if not real_gpus:
            preload_for_ranks(2)
        self.device_type, self.real_gpus = device_type, real_gpus
        self.pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(size)), strict=True)
        self.thread = threading.Thread(target=self._launch, args=(theirs,), daemon=True)
        self.thread.start()

    def _launch(self, pipes):
        try:
            serve = partial(_serve, pipes, self.device_type, self.real_gpus)
            LocalRanks(len(pipes), fork=not self.real_gpus).run(serve)
        except RankFailure as failure:
            print(failure)

    def run(self, request, timeout):
        for pipe in self.pipes:
            pipe.send(request)
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            for pipe in wait(waiting, 1):
                if isinstance(message := pipe.recv(), logging.LogRecord):
                    _logging.log_forwarded(message)
                    continue
                succeeded, results[pipe] = message
                if not succeeded:
                    pytest.fail(f"rank {self.pipes.index(pipe)}: {results[pipe]}", pytrace=False)
            if time.monotonic() > deadline or not self.thread.is_alive():
                pytest.fail(f"the ranks died, or took more than {timeout} s")
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for pipe in self.pipes:
            pipe.send(None)


class Ranks:
    """`ranks(4, function, *args)` runs the function on 4 ranks, and returns each one's result."""

    def __init__(self, device_type="cpu", *, real_gpus=False):
        self.pools, self.device_type, self.real_gpus = {}, device_type, real_gpus

    def __call__(self, size, function, *args, timeout=120):
        # A pool that failed is not put back.
        pool = self.pools.pop(size, None) or Pool(size, self.device_type, self.real_gpus)
        results = pool.run(partial(function, *args), timeout)
        self.pools[size] = pool
        return results

    def close(self):
        for pool in self.pools.values():
            pool.close()
        for pool in self.pools.values():
            pool.thread.join(30)
