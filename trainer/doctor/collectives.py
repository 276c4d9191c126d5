"""The doctor's distributed checks: each collective, the links between ranks, and ring attention.

Each is a task that the workers of all ranks run at the same time, after `join`.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.launch.rank import Rank
from meshmoe.models.config.fields import Precision
from meshmoe.trainer import compat
from meshmoe.trainer.checks import bounds
from meshmoe.trainer.checks.case import Tensors
from meshmoe.trainer.checks.cases.attention import AttentionCase
from meshmoe.trainer.checks.check import Problem
from meshmoe.trainer.checks.devices import seconds_of
from meshmoe.trainer.checks.result import Result, combined
from meshmoe.trainer.parallel.context.ring import ring_attention, zigzag_positions
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.mesh import Axis
from meshmoe.trainer.parallel.world import init_distributed, new_gloo_group

PROGRESS_TOPIC = "begun"

_ROUNDS, _POLL_SECONDS = 5, 0.25
_CHUNK_ALIGNMENT = 32  # elements of a rank's chunk: NCCL is slower on chunks that are not aligned
_MAX_RING_SIZE = 8

_process_group = contextlib.ExitStack()  # it stays open for as long as the worker lives

Call = Callable[[], object]


def message_bytes(device_type: str) -> int:
    """Return the size of each collective's message: enough to reach the links' bandwidth."""
    return 1 << (22 if device_type == "cpu" else 28)


def join(
    rank: Rank, address: tuple[str, int], prefix: str, seconds: float, device: torch.device
) -> Result:
    """Create the process groups as a training run does, through the store at `address`."""

    def connect() -> dist.Store:
        timeout = timedelta(seconds=seconds)
        return dist.PrefixStore(prefix, dist.TCPStore(*address, timeout=timeout))

    key, progress = f"{PROGRESS_TOPIC}/{rank.index}", connect()
    progress.set(key, "0")
    _process_group.enter_context(init_distributed(rank, device.type, seconds, connect()))
    threading.Thread(target=_post_progress, args=(progress, key), daemon=True).start()
    dist.barrier()
    return Result("passed")


def _post_progress(store: dist.Store, key: str) -> None:
    """Keep posting how many collectives this rank has started.

    When all ranks hang, the one that has started the fewest is the one that the others wait for.
    """
    posted = 0
    while True:
        started = sum(compat.collective_counts().values())
        if started != posted:
            store.set(key, str(started))
            posted = started
        time.sleep(_POLL_SECONDS)


def check_host_group(seconds: float, device: torch.device) -> Result:
    """Check the gloo group, which stop votes and background saves use on any device."""
    count = torch.ones(1)
    dist.all_reduce(count, group=new_gloo_group(seconds))
    return _compare_exactly(count, torch.full((1,), dist.get_world_size()))


def _compare_exactly(actual: Tensor, expected: Tensor) -> Result:
    if wrong := int((actual != expected).sum()):
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        message = f"{wrong:,} of {actual.numel():,} elements differ"
        return Result("wrong", error if error < torch.inf else None, 0.0, message=message)
    return Result("passed", 0.0, 0.0)


def _timed(call: Call, device: torch.device) -> float:
    dist.barrier()
    return min(seconds_of(call, device) for _ in range(_ROUNDS))


def exchange(sent: Tensor, received: Tensor, to: int, source: int) -> None:
    """Send to one rank while receiving from another."""
    ops = [dist.P2POp(dist.isend, sent, to), dist.P2POp(dist.irecv, received, source)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


class _Collectives:
    """Sets up each collective. A method returns the call, its output and the expected output.

    The values are small integers, so every sum is exact in any order and any precision.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.rank, self.ranks, self.dtype = dist.get_rank(), dist.get_world_size(), dtype
        elements = message_bytes(device.type) // dtype.itemsize
        self.chunk = max(1, elements // self.ranks // _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT
        self.index = torch.arange(self.chunk * self.ranks, device=device, dtype=torch.int32)

    def _pattern(self, rank: int, start: int = 0, stop: int | None = None) -> Tensor:
        return ((self.index[start:stop] + 7 * rank) % 251).to(self.dtype)

    def _terms(self) -> tuple[Tensor, Tensor]:
        """Return this rank's term and the sum over all ranks. An element has two nonzero terms."""
        values, owner = self.index % 61 + 1, self.index % self.ranks
        local = values.where(owner == self.rank, 0)
        local += (2 * values).where((owner + 1) % self.ranks == self.rank, 0)
        return local.to(self.dtype), (3 * values).to(self.dtype)

    def all_reduce(self) -> tuple[Call, Tensor, Tensor]:
        local, total = self._terms()
        return lambda: dist.all_reduce(local), local, total

    def reduce_scatter(self) -> tuple[Call, Tensor, Tensor]:
        local, total = self._terms()
        out = local.new_zeros(self.chunk)
        return lambda: compat.reduce_scatter(out, local), out, total.view(self.ranks, -1)[self.rank]

    def all_gather(self) -> tuple[Call, Tensor, Tensor]:
        chunks = [self._pattern(rank, 0, self.chunk) for rank in range(self.ranks)]
        expected = torch.cat(chunks)
        out = torch.zeros_like(expected)
        return lambda: compat.all_gather(out, chunks[self.rank]), out, expected

    def all_to_all(self) -> tuple[Call, Tensor, Tensor]:
        return self._all_to_all(lambda source, to: self.chunk)

    def uneven_all_to_all(self) -> tuple[Call, Tensor, Tensor]:
        """Set up an all-to-all with uneven and empty splits, as in token dispatch."""
        return self._all_to_all(lambda source, to: self.chunk * ((source + 2 * to + 1) % 3))

    def _all_to_all(self, split: Callable[[int, int], int]) -> tuple[Call, Tensor, Tensor]:
        sent = [split(self.rank, other) for other in range(self.ranks)]
        received = [split(other, self.rank) for other in range(self.ranks)]
        local = torch.cat([self._pattern(self.rank - 3 * to, 0, n) for to, n in enumerate(sent)])
        parts = [self._pattern(source - 3 * self.rank, 0, n) for source, n in enumerate(received)]
        expected = torch.cat(parts)
        out = torch.zeros_like(expected)
        return lambda: dist.all_to_all_single(out, local, received, sent), out, expected

    def broadcast(self) -> tuple[Call, Tensor, Tensor]:
        local = self._pattern(self.rank)
        return lambda: dist.broadcast(local, 0), local, self._pattern(0)

    def send(self) -> tuple[Call, Tensor, Tensor]:
        to, source = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks
        local = self._pattern(self.rank)
        out = torch.zeros_like(local)
        return partial(exchange, local, out, to, source), out, self._pattern(source)


COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "uneven_all_to_all",
    "broadcast",
    "send",
)


def bus_bytes(kind: str, ranks: int, device_type: str) -> float:
    """Return the bytes that a rank sends, as nccl-tests counts them for the bus bandwidth."""
    size = message_bytes(device_type)
    if kind in ("broadcast", "send"):
        return size
    if kind == "all_reduce":  # a reduce-scatter and an all-gather
        size *= 2
    return size * (ranks - 1) / ranks


def check_collective(kind: str, precision: Precision, device: torch.device) -> Result:
    """Check a collective in fp32, as for gradients, and in `precision`, in which it is timed."""
    results = []
    for dtype in dict.fromkeys([torch.float32, DTYPES[precision]]):
        call, out, expected = getattr(_Collectives(device, dtype), kind)()
        call()
        results.append(_compare_exactly(out, expected))
    return replace(combined(results), seconds=_timed(call, device))


def _pairings(rank: int, ranks: int, strides: tuple[int, ...]) -> Iterator[int | None]:
    """Yield this rank's peer in each round, in which every rank has one peer at most."""
    for stride in strides:
        for phase in (0, 1):
            peer = rank + stride if rank // stride % 2 == phase else rank - stride
            yield peer if 0 <= peer < ranks else None


def time_links(strides: tuple[int, ...], device: torch.device) -> dict[int, float]:
    """Return the seconds of an exchange with each neighbour, one pair at a time."""
    sent, received = torch.zeros(2, message_bytes(device.type) // 4, device=device)
    times = {}
    for peer in _pairings(dist.get_rank(), dist.get_world_size(), strides):
        dist.barrier()
        if peer is not None:
            call = partial(exchange, sent, received, peer, peer)
            times[peer] = min(seconds_of(call, device) for _ in range(1 + _ROUNDS))
    return times


def ring_size(ranks: int) -> int:
    """Return the ranks in each ring: all ranks take part, and the reference stays small."""
    return next((size for size in range(_MAX_RING_SIZE, 1, -1) if ranks % size == 0), ranks)


@dataclass(frozen=True)
class RingCheck:
    """A task that checks ring attention across real ranks against the unsharded reference."""

    case: AttentionCase
    precision: Precision

    def __call__(self, device: torch.device) -> Result:
        size = ring_size(dist.get_world_size())
        group, _ = dist.new_subgroups(size)
        axis = Axis(group.rank(), size, group)
        problem = Problem(self.case, device, DTYPES[self.precision])
        positions = zigzag_positions(self.case.length, axis.rank, size, device)
        masks = self.case.masks(device)

        def call(x: Tensors) -> Tensors:
            q, k, v = (x[name].index_select(1, positions).transpose(1, 2) for name in "qkv")
            out = ring_attention(axis, q, k, v, *masks).transpose(1, 2)
            unsharded = out.new_zeros(len(out), self.case.length, *out.shape[2:])
            return {"out": unsharded.index_copy(1, positions, out)}

        def run() -> Tensors:
            return problem.forward_and_backward(call, problem.inputs)

        results = {name: tensor.contiguous() for name, tensor in run().items()}
        for tensor in results.values():  # each rank has its local positions, and zeros elsewhere
            dist.all_reduce(tensor, group=group)
        return replace(bounds.compare(results, problem.expected), seconds=_timed(run, device))
