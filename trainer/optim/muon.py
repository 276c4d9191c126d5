"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised by Newton-Schulz iteration.

The update is scaled to the RMS of a typical AdamW update, as in Moonlight (Liu et al., 2025), so
that one learning rate serves both Muon and the parameters that stay on AdamW.

Orthogonalisation is not elementwise: it needs the unsharded matrix. There are three cases.

- FSDP shards a stack of experts between matrices, so each matrix is already complete on one rank.
- FSDP shards a single matrix by rows. The ranks take such matrices in rounds, one matrix a rank: an
  all-to-all brings each rank all rows of its matrix, and a second one returns the results.
- If a tensor-parallel axis also shards the matrix, its ranks all-gather it and repeat the work.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer.config.train import MUON_ELEMENTS
from meshmoe.trainer.optim.rules import UpdateRule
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


@dataclass
class Muon(UpdateRule):
    """Muon on sharded parameters. `step` is a collective, and iterates in `dtype`."""

    meshes: Meshes
    dtype: torch.dtype

    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        # `skipped` is on the device. So a skipped step still runs, with a learning rate of 0.
        applied = skipped == 0
        step_lr = torch.where(applied, lr, 0.0)
        for index, update in self._orthogonal_updates(divisor, applied):
            shard = self.shards[index]
            scale = UPDATE_RMS * max(shard.shape[-2:]) ** 0.5
            weight = shard.weight.mul_(1 - step_lr * self.weight_decay)
            weight.addcmul_(update.to(weight).view_as(weight), step_lr, value=-scale)

    def _nesterov_direction(self, index: int, divisor: Tensor, applied: Tensor) -> Tensor:
        """Update one shard's momentum, and return the direction to orthogonalise."""
        # A skipped step's gradient may be NaN, so replace it with zeros.
        grad = self.shards[index].grad.div(divisor).where(applied, 0)
        if beta := self.config.momentum:
            momentum = self.states[index]["momentum"]
            momentum.lerp_(grad, torch.where(applied, 1 - beta, 0.0))
            grad.lerp_(momentum, beta)
        return grad.to(self.meshes.device)

    def _orthogonal_updates(self, divisor: Tensor, applied: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the index of each shard, with its part of the orthogonalised direction."""
        fsdp = self.meshes["fsdp"]
        row_sharded: dict[Placement, list[int]] = {}
        for index, shard in enumerate(self.shards):
            placement, shape = shard.placement, shard.placement.module_shape
            if len(shape) == 2 and placement.sharded_over == "fsdp" and fsdp.size > 1:
                row_sharded.setdefault(placement, []).append(index)
            elif shard.weight.numel():
                stack = self._nesterov_direction(index, divisor, applied).view(-1, *shape[-2:])
                # A few matrices at a time, to bound the memory of the temporaries.
                for chunk in stack.split(max(1, MUON_ELEMENTS // stack[0].numel())):
                    chunk.copy_(self._orthogonalise_tp_shards(chunk, placement))
                yield index, stack
        # Matrices with the same placement have the same shape, so they can share an all-to-all.
        for placement, indices in row_sharded.items():
            for start in range(0, len(indices), fsdp.size):
                batch = indices[start : start + fsdp.size]
                directions = [self._nesterov_direction(index, divisor, applied) for index in batch]
                results = self._orthogonalise_fsdp_shards(directions, placement, fsdp)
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
