"""Benchmarks matmuls, attention, memory, kernel launches and collectives, with all ranks busy."""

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
    fraction_sent,
    latency_steps,
)

_REPEATS, _TIMEOUT_SECONDS = 9, 300
_ALIGNED = 32  # elements of a rank's shard: NCCL is slower on shards that are not aligned


def _seconds(work: Callable[[], object], device: torch.device, calls_at_once: int = 1) -> float:
    """Return the median time of `work`. All ranks call this, so that they are busy together."""
    work()
    dist.barrier()
    times = []
    for _ in range(_REPEATS):
        started = clock(device)
        for _ in range(calls_at_once):
            work()
        times.append((clock(device) - started) / calls_at_once)
    return statistics.median(times)


def _compute_speeds(device: torch.device, dtype: torch.dtype) -> tuple[float, float, float, float]:
    """Measure the first four fields of `Speeds`."""
    on_cpu = device.type == "cpu"
    random = partial(torch.randn, device=device, dtype=dtype)
    slow = on_cpu and dtype != torch.float32 and not compat.has_native_bf16("cpu")
    size = 4096
    if on_cpu:
        size = 128 if slow else 512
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


def _send_to_next(full: Tensor, other: Tensor, group: dist.ProcessGroup) -> None:
    ways = (dist.isend, full, 1), (dist.irecv, other, -1)
    ops = [
        dist.P2POp(op, data, group=group, group_peer=(group.rank() + way) % group.size())
        for op, data, way in ways
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def _link(kind: Collective, group: dist.ProcessGroup, device: torch.device) -> Link:
    """Take a collective's latency from a small message, and its bandwidth from a large one."""
    ranks = group.size()
    block = ranks * _ALIGNED

    def seconds(elements: int, calls_at_once: int) -> float:
        full, other = torch.zeros(2, -(-elements // block) * block, device=device)
        shard = other[: len(full) // ranks]
        calls: dict[Collective, Callable[[], object]] = {
            "all_gather": lambda: compat.all_gather(full, shard, group=group),
            "reduce_scatter": lambda: compat.reduce_scatter(shard, full, group=group),
            "all_reduce": lambda: dist.all_reduce(full, group=group),
            "all_to_all": lambda: dist.all_to_all_single(other, full, group=group),
            "send": lambda: _send_to_next(full, other, group),
        }
        return _seconds(calls[kind], device, calls_at_once)

    elements = 1 << (20 if device.type == "cpu" else 26)
    small, large = seconds(256, 10), seconds(elements, 2)
    sent = 4 * elements * fraction_sent(kind, ranks)
    return Link(small / latency_steps(kind, ranks), sent / max(large - small, large / 2))


def _links(groups: list[list[int]], device: torch.device) -> Links:
    if len(groups[0]) == 1:
        return {}
    group, _ = dist.new_subgroups_by_enumeration(groups)
    return {kind: _link(kind, group, device) for kind in COLLECTIVES}


def calibrate(device_type: DeviceType, precision: Precision, rank: Rank) -> Calibration:
    """Measure this rank's speeds. Every rank of the world must call it."""
    if device_type == "cpu":
        keep_freed_memory()
    with init_distributed(rank, device_type, _TIMEOUT_SECONDS) as device:
        world, node = rank.world_size, broadcast_object(rank.local_size)
        nodes = [list(range(first, min(world, first + node))) for first in range(0, world, node)]
        rails = [list(range(first, world, node)) for first in range(node)]
        computing = _compute_speeds(device, DTYPES[precision])
        speeds = Speeds(*computing, _links(nodes, device), _links(rails, device))
    name, memory = device_name(device_type), rank_memory(device_type, node)
    return Calibration(1, name, device_type, precision, node, memory, speeds)
