"""`python -m tests.trainer.checks.planted COMMAND ...` is meshmoe with faults in its workers.

$FAULTS is a comma-separated list of the faults to inject.
"""

import os
import resource
import signal
import sys
import time

import torch.distributed as dist
from torch.nn import functional as F

from meshmoe.models.moe.backends import BACKENDS, fused, reference
from meshmoe.trainer.checks import worker
from meshmoe.trainer.checks.cases import dense
from meshmoe.trainer.cli.main import main

FAULTS = os.environ["FAULTS"].split(",")


def wrong_forward(tokens, routing, matrices):
    out = fused(tokens, routing, matrices)
    return out + 0.1 * out.detach()


def wrong_backward(tokens, routing, matrices):
    weights = routing.weights * 1.1 - routing.weights.detach() * 0.1
    return reference(tokens, routing._replace(weights=weights), matrices)


def crash(*args, **kwargs):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("last words", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGSEGV)


def delayed(function, seconds):
    return lambda *args, **kwargs: time.sleep(seconds) or function(*args, **kwargs)


def plant(rank):
    if "wrong forward" in FAULTS:
        BACKENDS["fused"] = wrong_forward
    if "wrong backward" in FAULTS:
        BACKENDS["reference"] = wrong_backward
    if "crashing loss" in FAULTS and rank.index == 0:
        dense.summed_cross_entropy = crash
    if "crashing triton" in FAULTS and rank.index == 0:
        BACKENDS["triton"] = crash
    if rank.index != 1:
        return
    if "slow rank" in FAULTS:
        F.linear = delayed(F.linear, 0.25)
    if "wrong broadcast" in FAULTS:
        broadcast = dist.broadcast
        dist.broadcast = lambda tensor, source: broadcast(tensor, source) or tensor[7].add_(1)
    if "stuck rank" in FAULTS:
        dist.all_reduce = delayed(dist.all_reduce, 1000)


worker.PROGRAM = ["-m", __spec__.name]  # in a spawned rank too, which imports this again

if __name__ == "__main__":
    if sys.argv[1].isdecimal():  # a worker's pipe
        share_cores = worker.share_cores
        worker.share_cores = lambda rank: plant(rank) or share_cores(rank)
        worker.serve()
    sys.exit(main())
