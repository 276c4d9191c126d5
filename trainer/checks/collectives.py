"""Tasks that all ranks' workers run together: each collective, the links, and ring attention."""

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
from meshmoe.trainer import compat
from meshmoe.trainer.checks import bounds
from meshmoe.trainer.checks.case import Tensors
from meshmoe.trainer.checks.cases.attention import AttentionCase
from meshmoe.trainer.checks.check import Problem
from meshmoe.trainer.checks.devices import seconds_of
from meshmoe.trainer.checks.result import Result, combined
from meshmoe.trainer.config.fields import Precision
from meshmoe.trainer.parallel.context.ring import ring_attention, ring_positions
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.mesh import Axis
from meshmoe.trainer.parallel.world import host_group, joined

BEGUN = "begun"

_ROUNDS, _POLL_SECONDS = 5, 0.25
_ALIGNED = 32  # elements of a rank's chunk: NCCL is slower on chunks that are not aligned
_MOST_IN_A_RING = 8

_joined = contextlib.ExitStack()  # it stays open for as long as the worker lives

Call = Callable[[], object]


def message_bytes(device_type: str) -> int:
    return 1 << (22 if device_type == "cpu" else 28)


def join(
    rank: Rank, address: tuple[str, int], prefix: str, seconds: float, device: torch.device
) -> Result:
    """Make the process groups as a run does, through the store at `address`."""

    def connect() -> dist.Store:
        timeout = timedelta(seconds=seconds)
        return dist.PrefixStore(prefix, dist.TCPStore(*address, timeout=timeout))

    key, progress = f"{BEGUN}/{rank.index}", connect()
    progress.set(key, "0")
    _joined.enter_context(joined(rank, device.type, seconds, connect()))
    threading.Thread(target=_post_progress, args=(progress, key), daemon=True).start()
    dist.barrier()
    return Result("passed")


def _post_progress(store: dist.Store, key: str) -> None:
    """When all ranks hang, the one that has begun the fewest collectives holds the others up."""
    posted = 0
    while True:
        if (begun := sum(compat.collectives_begun().values())) != posted:
            store.set(key, str(posted := begun))
        time.sleep(_POLL_SECONDS)


def check_host_group(seconds: float, device: torch.device) -> Result:
    """Stop votes and background saves use gloo, whatever the device."""
    dist.all_reduce(count := torch.ones(1), group=host_group(seconds))
    return _verdict(count, torch.full((1,), dist.get_world_size()))


def _verdict(actual: Tensor, expected: Tensor) -> Result:
    if wrong := int((actual != expected).sum()):
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        message = f"{wrong:,} of {actual.numel():,} elements differ"
        return Result("wrong", error if error < torch.inf else None, 0.0, message=message)
    return Result("passed", 0.0, 0.0)


def _timed(call: Call, device: torch.device) -> float:
    dist.barrier()
    return min(seconds_of(call, device) for _ in range(_ROUNDS))


def exchange(sent: Tensor, received: Tensor, to: int, source: int) -> None:
    ops = [dist.P2POp(dist.isend, sent, to), dist.P2POp(dist.irecv, received, source)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


class _Messages:
    """Each method returns a call, the tensor that it fills, and what must then be in that.

    The values are small integers, so every sum is exact in any order and any precision.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.rank, self.ranks, self.dtype = dist.get_rank(), dist.get_world_size(), dtype
        elements = message_bytes(device.type) // dtype.itemsize
        self.chunk = max(1, elements // self.ranks // _ALIGNED) * _ALIGNED
        self.index = torch.arange(self.chunk * self.ranks, device=device, dtype=torch.int32)

    def _of(self, rank: int, start: int = 0, stop: int | None = None) -> Tensor:
        return ((self.index[start:stop] + 7 * rank) % 251).to(self.dtype)

    def _terms(self) -> tuple[Tensor, Tensor]:
        """This rank's term and the sum. An element has two terms that are not zero."""
        values, owner = self.index % 61 + 1, self.index % self.ranks
        own = values.where(owner == self.rank, 0)
        own += (2 * values).where((owner + 1) % self.ranks == self.rank, 0)
        return own.to(self.dtype), (3 * values).to(self.dtype)

    def all_reduce(self) -> tuple[Call, Tensor, Tensor]:
        own, total = self._terms()
        return lambda: dist.all_reduce(own), own, total

    def reduce_scatter(self) -> tuple[Call, Tensor, Tensor]:
        own, total = self._terms()
        out = own.new_zeros(self.chunk)
        return lambda: compat.reduce_scatter(out, own), out, total.view(self.ranks, -1)[self.rank]

    def all_gather(self) -> tuple[Call, Tensor, Tensor]:
        chunks = [self._of(rank, 0, self.chunk) for rank in range(self.ranks)]
        out = torch.zeros_like(expected := torch.cat(chunks))
        return lambda: compat.all_gather(out, chunks[self.rank]), out, expected

    def all_to_all(self) -> tuple[Call, Tensor, Tensor]:
        return self._all_to_all(lambda source, to: self.chunk)

    def uneven_all_to_all(self) -> tuple[Call, Tensor, Tensor]:
        """With empty splits too, as in the dispatch of tokens."""
        return self._all_to_all(lambda source, to: self.chunk * ((source + 2 * to + 1) % 3))

    def _all_to_all(self, split: Callable[[int, int], int]) -> tuple[Call, Tensor, Tensor]:
        sent = [split(self.rank, other) for other in range(self.ranks)]
        received = [split(other, self.rank) for other in range(self.ranks)]
        own = torch.cat([self._of(self.rank - 3 * to, 0, n) for to, n in enumerate(sent)])
        parts = [self._of(source - 3 * self.rank, 0, n) for source, n in enumerate(received)]
        out = torch.zeros_like(expected := torch.cat(parts))
        return lambda: dist.all_to_all_single(out, own, received, sent), out, expected

    def broadcast(self) -> tuple[Call, Tensor, Tensor]:
        own = self._of(self.rank)
        return lambda: dist.broadcast(own, 0), own, self._of(0)

    def send(self) -> tuple[Call, Tensor, Tensor]:
        to, source = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks
        out = torch.zeros_like(own := self._of(self.rank))
        return partial(exchange, own, out, to, source), out, self._of(source)


COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter"),
    *("all_to_all", "uneven_all_to_all", "broadcast", "send"),
)


def bus_bytes(kind: str, ranks: int, device_type: str) -> float:
    """Return what a rank sends, as nccl-tests counts it for the bus bandwidth."""
    share = 1.0 if kind in ("broadcast", "send") else (ranks - 1) / ranks
    return message_bytes(device_type) * share * (2 if kind == "all_reduce" else 1)


def check_collective(kind: str, precision: Precision, device: torch.device) -> Result:
    """In fp32, as gradients travel, and then timed in the precision of the activations."""
    results = []
    for dtype in dict.fromkeys([torch.float32, DTYPES[precision]]):
        call, out, expected = getattr(_Messages(device, dtype), kind)()
        call()
        results.append(_verdict(out, expected))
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
    return next((size for size in range(_MOST_IN_A_RING, 1, -1) if ranks % size == 0), ranks)


@dataclass(frozen=True)
class RingCheck:
    case: AttentionCase
    precision: Precision

    def __call__(self, device: torch.device) -> Result:
        size = ring_size(dist.get_world_size())
        group, _ = dist.new_subgroups(size)
        axis = Axis(group.rank(), size, group)
        problem = Problem(self.case, device, DTYPES[self.precision])
        own = ring_positions(self.case.length, axis.rank, size, device)
        masks = self.case.masks(device)

        def call(x: Tensors) -> Tensors:
            q, k, v = (x[name].index_select(1, own).transpose(1, 2) for name in "qkv")
            out = ring_attention(axis, q, k, v, *masks).transpose(1, 2)
            unsharded = out.new_zeros(len(out), self.case.length, *out.shape[2:])
            return {"out": unsharded.index_copy(1, own, out)}

        def run() -> Tensors:
            return problem.forward_and_backward(call, problem.inputs)

        results = {name: tensor.contiguous() for name, tensor in run().items()}
        for tensor in results.values():  # each rank has its own positions, and zeros elsewhere
            dist.all_reduce(tensor, group=group)
        return replace(bounds.compare(results, problem.expected), seconds=_timed(run, device))
