"""Splits an fp32 master into its bf16 weight and its low 16 bits, for `reuse_fp32_param`.

The method is MindSpeed's. While the passes run, the bf16 weight that they need anyway is the only
copy of the master's upper half. Joining the halves again gives back every bit.

The weight is the master rounded to the nearest, and the low half is the signed remainder. A tie
rounds away from zero and not to even, since a remainder has room for only one of the two ties.
"""

import torch
from torch import Tensor

from meshmoe.trainer.parallel.placement import ParameterShard, local

_CHUNK = 1 << 24  # elements at a time, which bounds the temporaries


def _chunks(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    return zip(*(tensor.view(-1).split(_CHUNK) for tensor in tensors), strict=True)


def split_off_low_half(master: Tensor) -> Tensor:
    """Round a contiguous fp32 tensor to bf16's values in place. Return the remainders, as int16."""
    bits = master.view(torch.int32)
    low = bits.short()
    bits.add_(0x8000).bitwise_and_(-0x10000)
    return low


def join_halves(master: Tensor, weight: Tensor, low: Tensor) -> None:
    """Overwrite `master` with the values whose halves are the bf16 `weight` and `low`."""
    for whole, upper, lower in _chunks(master, weight, low):
        whole.copy_(upper).view(torch.int32).add_(lower)


def upper_half_of(master: Tensor) -> Tensor:
    """Return the bf16 view of the master's memory in which `separate` leaves the weight."""
    return master.view(-1).view(torch.bfloat16)[: master.numel()].view(master.shape)


def _lower_half_of(master: Tensor) -> Tensor:
    return master.view(-1).view(torch.int16)[master.numel() :]


def separate(master: Tensor) -> None:
    """Rearrange a master's own memory as its bf16 weight, followed by the low halves."""
    low = split_off_low_half(master)
    upper_half_of(master).copy_(master.bfloat16())
    _lower_half_of(master).copy_(low.view(-1))


def interleave(master: Tensor) -> None:
    """Undo `separate`."""
    join_halves(master, upper_half_of(master).clone(), _lower_half_of(master).clone())


class ShardWithoutUpperHalf:
    """An FSDP shard of a master, whose upper half lies in its unit's gathered bf16 weights."""

    def __init__(self, shard: ParameterShard) -> None:
        """Round the master, so that FSDP's cast of it for the all-gather is exact."""
        self.shard, self._master = shard, local(shard.parameter)
        self._low = split_off_low_half(self._master)
        self._bytes = self._master.untyped_storage().nbytes()

    def free(self) -> None:
        """Free the master's memory, once it is gathered. Its views are valid again on `restore`."""
        self._master.untyped_storage().resize_(0)

    def restore(self, gathered: Tensor, rank: int) -> None:
        """Rebuild the master from this rank's rows of the gathered weight."""
        master, placement = self._master, self.shard.placement
        storage = master.untyped_storage()
        storage.resize_(self._bytes)
        if self._bytes > master.nbytes:  # FSDP's padding
            master.new_empty(0).set_(storage).zero_()
        first = placement.layout.coordinate(placement.sharded_over, rank) * placement.fsdp_rows
        join_halves(master, gathered.detach()[first : first + len(master)], self._low)
