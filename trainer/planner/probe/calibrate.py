"""Measures what a rank reaches while all are busy: products, memory, operations and collectives."""

import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.launch.rank import Rank
from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer import compat
from meshmoe.trainer.checks.devices import clock, device_name
from meshmoe.trainer.engine.memory import rank_memory
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.world import broadcast_object, init_distributed
from meshmoe.trainer.planner.cost.machine import (
    COLLECTIVES,
    Calibration,
    Collective,
    Link,
    Links,
    Speeds,
)

_REPEATS, _TIMEOUT_SECONDS = 9, 300
_ALIGNED = 32  # elements of a rank's part: NCCL is slower on parts that are not aligned


def _seconds(work: Callable[[], object], device: torch.device, in_a_row: int = 1) -> float:
    """A collective, so that the ranks work at the same time."""
    work()
    dist.barrier()
    times = []
    for _ in range(_REPEATS):
        started = clock(device)
        for _ in range(in_a_row):
            work()
        times.append((clock(device) - started) / in_a_row)
    return statistics.median(times)


def _computing(device: torch.device, dtype: torch.dtype) -> tuple[float, float, float, float]:
    on_cpu = device.type == "cpu"
    random = partial(torch.randn, device=device, dtype=dtype)
    slow = on_cpu and dtype != torch.float32 and not compat.has_native_bf16("cpu")
    size = (128 if slow else 512) if on_cpu else 4096
    left, right = random(2, size, size)
    matmul = 2 * size**3 / _seconds(lambda: left @ right.T, device, 4)

    heads, width = (4, 64) if on_cpu else (32, 128)
    q, k, v = (random(1, heads, size, width, requires_grad=True) for _ in range(3))

    def attend() -> None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.autograd.grad(out, (q, k, v), out)

    attention = 3.5 * 2 * heads * width * size**2 / _seconds(attend, device)
    a, b, total = torch.zeros(3, 1 << (23 if on_cpu else 27), device=device)
    memory = 3 * a.nbytes / _seconds(lambda: torch.add(a, b, out=total), device)
    one = torch.ones(8, device=device, requires_grad=True)

    def chain() -> None:
        x = one
        for _ in range(50):
            x = x.sin()
        torch.autograd.grad(x, one, one)

    return matmul, attention, memory, _seconds(chain, device, 4) / 100


def _pass_on(whole: Tensor, other: Tensor, group: dist.ProcessGroup) -> None:
    ways = (dist.isend, whole, 1), (dist.irecv, other, -1)
    ops = [
        dist.P2POp(op, data, group=group, group_peer=(group.rank() + way) % group.size())
        for op, data, way in ways
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def _link(kind: Collective, group: dist.ProcessGroup, device: torch.device) -> Link:
    ranks = group.size()
    block = ranks * _ALIGNED

    def seconds(elements: int, in_a_row: int) -> float:
        whole, other = torch.zeros(2, -(-elements // block) * block, device=device)
        part = other[: len(whole) // ranks]
        calls: dict[Collective, Callable[[], object]] = {
            "all_gather": lambda: compat.all_gather(whole, part, group=group),
            "reduce_scatter": lambda: compat.reduce_scatter(part, whole, group=group),
            "all_reduce": lambda: dist.all_reduce(whole, group=group),
            "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
            "send": lambda: _pass_on(whole, other, group),
        }
        return _seconds(calls[kind], device, in_a_row)

    elements = 1 << (20 if device.type == "cpu" else 26)
    small, large = seconds(256, 10), seconds(elements, 2)
    share = 1 if kind == "send" else (1 - 1 / ranks) * (1 + (kind == "all_reduce"))
    steps = 1 if kind == "send" else (1 + math.log2(ranks)) / 2
    return Link(small / steps, 4 * elements * share / max(large - small, large / 2))


def _links(groups: list[list[int]], device: torch.device) -> Links:
    if len(groups[0]) == 1:
        return {}
    group, _ = dist.new_subgroups_by_enumeration(groups)
    return {kind: _link(kind, group, device) for kind in COLLECTIVES}


def calibrate(device_type: DeviceType, precision: Precision, rank: Rank) -> Calibration:
    if device_type == "cpu":
        keep_freed_memory()
    with init_distributed(rank, device_type, _TIMEOUT_SECONDS) as device:
        world, node = rank.world_size, broadcast_object(rank.local_size)
        nodes = [list(range(first, min(world, first + node))) for first in range(0, world, node)]
        rails = [list(range(first, world, node)) for first in range(node)]
        computing = _computing(device, DTYPES[precision])
        speeds = Speeds(*computing, _links(nodes, device), _links(rails, device))
    name, memory = device_name(device_type), rank_memory(device_type, node)
    return Calibration(1, name, device_type, precision, node, memory, speeds)
