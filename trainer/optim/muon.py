"""Muon: Nesterov momentum, orthogonalised a whole matrix at a time in any layout."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer.config.optimizer import MUON_ELEMENTS
from meshmoe.trainer.optim.rules import Rule
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.mesh import Axis, Meshes
from meshmoe.trainer.parallel.placement import Placement

# Newton-Schulz steps, and the quintic that each applies to the singular values (Jordan et al.).
STEPS, COEFFICIENTS, LEAST_NORM = 5, (3.4445, -4.7750, 2.0315), 1e-7
# The root mean square of a typical AdamW update. At this size, one learning rate serves both.
UPDATE_RMS = 0.2


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, a, b] -> the same singular vectors, with singular values near 1, computed in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    x, (a, b, c) = (matrices / norms.clamp(min=LEAST_NORM)).to(dtype), COEFFICIENTS
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@dataclass
class Muon(Rule):
    """A stack of experts is cut between matrices, so each is whole where it is.

    A lone matrix is cut by rows. The ranks that share it take one matrix each, in rounds.
    Where a tensor axis has cut a matrix, its ranks gather it, and each does the same work.
    """

    meshes: Meshes
    dtype: torch.dtype

    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        moves, rate = skipped == 0, lr * (1 - skipped)
        for index, update in self._orthogonal_updates(divisor, moves):
            shard = self.shards[index]
            size = UPDATE_RMS * max(shard.shape[-2:]) ** 0.5
            weight = shard.weight.mul_(1 - rate * self.weight_decay)
            weight.addcmul_(update.to(weight).view_as(weight), rate, value=-size)

    def _direction(self, index: int, divisor: Tensor, moves: Tensor) -> Tensor:
        """Advances the momentum. A skipped step's gradient may be anything, and is not read."""
        grad = self.shards[index].grad.div(divisor).where(moves, 0)
        if beta := self.config.momentum:
            momentum = self.states[index]["momentum"].lerp_(grad, moves * (1 - beta))
            grad.lerp_(momentum, beta)
        return grad.to(self.meshes.device)

    def _orthogonal_updates(self, divisor: Tensor, moves: Tensor) -> Iterator[tuple[int, Tensor]]:
        axis = self.meshes["fsdp"]
        cut: dict[Placement, list[int]] = {}
        for index, shard in enumerate(self.shards):
            placement, shape = shard.placement, shard.placement.module_shape
            if len(shape) == 2 and placement.sharded_over == "fsdp" and axis.size > 1:
                cut.setdefault(placement, []).append(index)
            elif shard.weight.numel():
                stack = self._direction(index, divisor, moves).view(-1, *shape[-2:])
                for part in stack.split(max(1, MUON_ELEMENTS // stack[0].numel())):
                    part.copy_(self._as_a_whole(part, placement))
                yield index, stack
        for placement, indices in cut.items():
            for first in range(0, len(indices), axis.size):
                members = indices[first : first + axis.size]
                parts = [self._direction(index, divisor, moves) for index in members]
                yield from zip(members, self._one_each(parts, placement, axis), strict=True)

    def _as_a_whole(self, stack: Tensor, placement: Placement) -> Tensor:
        """[N, a, b], as a module holds them -> the same part of their orthogonal forms."""
        for dim, name in placement.cuts:
            if (back := dim - len(placement.shape)) >= -2:
                whole = collectives.gather(stack, self.meshes[name], back)
                return collectives.own_part(
                    orthogonalise(whole, self.dtype), self.meshes[name], back
                )
        return orthogonalise(stack, self.dtype)

    def _one_each(self, parts: list[Tensor], placement: Placement, axis: Axis) -> Tensor:
        """This rank's rows of up to `axis.size` matrices -> its rows of their orthogonal forms."""
        (own, columns), rows = parts[0].shape, placement.module_shape[0]
        pieces = parts[0].new_zeros(axis.size, -(-rows // axis.size), columns)
        pieces[: len(parts), :own] = torch.stack(parts)
        dist.all_to_all_single(mine := torch.empty_like(pieces), pieces, group=axis.group)
        if axis.rank < len(parts):
            whole = mine.view(1, -1, columns)[:, :rows]  # only the last ranks' pieces are padded
            whole.copy_(self._as_a_whole(whole, placement))
        dist.all_to_all_single(pieces, mine, group=axis.group)
        return pieces[: len(parts), :own]
