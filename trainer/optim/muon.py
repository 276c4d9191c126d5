"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised by Newton-Schulz iteration.

The update is scaled to the RMS of a typical AdamW update, as in Moonlight (Liu et al., 2025), so
that one learning rate serves both Muon and the parameters that stay on AdamW.

Orthogonalisation is not elementwise: it needs the unsharded matrix. There are three cases.

- FSDP shards a stack of experts between matrices, so each matrix is already complete on one rank.
- FSDP shards a single matrix by rows. The ranks take such matrices in rounds, one matrix a rank: an
  all-to-all brings each rank all rows of its matrix, and a second one returns the results.
- If a tensor-parallel axis also shards the matrix, its ranks all-gather it and repeat the work.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer.config.train import MUON_ELEMENTS
from meshmoe.trainer.optim.kernels.update import Update
from meshmoe.trainer.optim.rules import UpdateRule
from meshmoe.trainer.optim.shard_state import ShardState
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.mesh import Axis, Meshes
from meshmoe.trainer.parallel.placement import Placement

NS_STEPS = 5
# Each Newton-Schulz step maps a singular value s to a s + b s^3 + c s^5.
NS_COEFFICIENTS = 3.4445, -4.7750, 2.0315
MIN_NORM = 1e-7
UPDATE_RMS = 0.2


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of each matrix in `[N, rows, columns]` towards 1, in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:  # transpose, to get the smaller Gram matrix
        return orthogonalise(matrices.mT, dtype).mT
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    x = (matrices / norms.clamp(min=MIN_NORM)).to(dtype)
    a, b, c = NS_COEFFICIENTS
    for _ in range(NS_STEPS):
        gram = x @ x.mT
        # x = a x + (b gram + c gram^2) x
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _scale(member: ShardState) -> float:
    return UPDATE_RMS * max(member.shard.shape[-2:]) ** 0.5


@dataclass
class Muon(UpdateRule):
    """Muon on sharded parameters. `step` is a collective, and iterates in `dtype`."""

    meshes: Meshes
    dtype: torch.dtype

    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        # `skipped` is on the device. So a skipped step still runs, and then changes nothing.
        if self.config.rounds:
            self._rounded_step(lr, divisor, skipped, updates)
            return
        applied = skipped == 0
        step_lr = torch.where(applied, lr, 0.0)
        for member, update in self._orthogonal_updates(partial(self._direction, divisor, applied)):
            weight = member.shard.weight.mul_(1 - step_lr * self.weight_decay)
            weight.addcmul_(update.to(weight).view_as(weight), step_lr, value=-_scale(member))

    def _direction(self, divisor: Tensor, applied: Tensor, member: ShardState) -> Tensor:
        """Update one shard's fp32 momentum, and return the Nesterov direction."""
        # A skipped step's gradient may be NaN, so replace it with zeros.
        grad = member.shard.grad.div(divisor).where(applied, 0)
        if beta := self.config.momentum:
            for chunk in member.chunks(grad):
                momentum = chunk.states[0].values
                momentum.lerp_(chunk.weight, torch.where(applied, 1 - beta, 0.0))
                chunk.weight.lerp_(momentum, beta)
        return grad.to(self.meshes.device)

    def _rounded_step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        """Do the same with the kernel for low precision. Applying the update is a step of SGD."""
        betas = self.config.momentum, 0.0
        nesterov = Update.of("nesterov", 0.0, 0.0, (divisor, skipped, updates), betas)
        sgd = Update.of("sgd", lr, self.weight_decay, (torch.ones_like(divisor), skipped, updates))

        def direction(member: ShardState) -> Tensor:
            if not self.config.momentum:
                return member.shard.grad.float().div(divisor).to(self.meshes.device)
            out = torch.zeros_like(member.shard.weight, dtype=torch.float32)
            for chunk in member.chunks(out):
                self.kernel(nesterov, chunk)
            return out.to(self.meshes.device)

        for member, update in self._orthogonal_updates(direction):
            if update.numel():
                scaled = update.mul_(_scale(member)).to(divisor.device)
                self.kernel(sgd, member.stateless_chunk(scaled))

    def _orthogonal_updates(
        self, direction: Callable[[ShardState], Tensor]
    ) -> Iterator[tuple[ShardState, Tensor]]:
        """Yield each shard, with its part of the orthogonalised direction."""
        fsdp = self.meshes["fsdp"]
        row_sharded: dict[Placement, list[ShardState]] = {}
        for member in self.members:
            placement, shape = member.shard.placement, member.shard.placement.module_shape
            if len(shape) == 2 and placement.sharded_over == "fsdp" and fsdp.size > 1:
                row_sharded.setdefault(placement, []).append(member)
            elif member.shard.weight.numel():
                stack = direction(member).view(-1, *shape[-2:])
                # A few matrices at a time, to bound the memory of the temporaries.
                for chunk in stack.split(max(1, MUON_ELEMENTS // stack[0].numel())):
                    chunk.copy_(self._orthogonalise_tp_shards(chunk, placement))
                yield member, stack
        # Matrices with the same placement have the same shape, so they can share an all-to-all.
        for placement, members in row_sharded.items():
            for start in range(0, len(members), fsdp.size):
                batch = members[start : start + fsdp.size]
                results = self._orthogonalise_fsdp_shards([*map(direction, batch)], placement, fsdp)
                yield from zip(batch, results, strict=True)

    def _orthogonalise_tp_shards(self, stack: Tensor, placement: Placement) -> Tensor:
        """Orthogonalise `[N, rows, columns]`, whose matrices may be tensor-parallel shards."""
        for dim, axis_name in placement.sharded_dims:
            dim_from_end = dim - len(placement.shape)
            if dim_from_end >= -2:  # rows or columns, and not the expert dimension
                axis = self.meshes[axis_name]
                unsharded = collectives.all_gather(stack, axis, dim_from_end)
                result = orthogonalise(unsharded, self.dtype)
                return collectives.local_chunk(result, axis, dim_from_end)
        return orthogonalise(stack, self.dtype)

    def _orthogonalise_fsdp_shards(
        self, shards: list[Tensor], placement: Placement, fsdp: Axis
    ) -> Tensor:
        """Orthogonalise matrix i on rank i. Take and return this rank's rows of each matrix."""
        local_rows, columns = shards[0].shape
        rows = placement.module_shape[0]
        padded_rows = -(-rows // fsdp.size)
        by_matrix = shards[0].new_zeros(fsdp.size, padded_rows, columns)
        by_matrix[: len(shards), :local_rows] = torch.stack(shards)
        by_rank = torch.empty_like(by_matrix)
        dist.all_to_all_single(by_rank, by_matrix, group=fsdp.group)
        if fsdp.rank < len(shards):
            # Only the last ranks' shards are padded, so all the padding is at the end.
            matrix = by_rank.view(1, -1, columns)[:, :rows]
            matrix.copy_(self._orthogonalise_tp_shards(matrix, placement))
        dist.all_to_all_single(by_matrix, by_rank, group=fsdp.group)
        return by_matrix[: len(shards), :local_rows]
