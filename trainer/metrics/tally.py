"""A step's sums, kept on the device and added over all ranks in one collective."""

import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.models.context import RouterReport
from meshmoe.trainer.metrics.load import Load

_USUAL = 4  # sums that every router reports


@dataclass(frozen=True)
class StepTotals:
    """The same on every rank. Losses are means over tokens, and the router's over layers too."""

    tokens: int
    loss: float
    balance_loss: float
    z_loss: float
    load: Load
    entropies: list[float]  # of a token's scores, by MoE layer
    router_metrics: dict[str, float]  # a user's router's own
    dropped_fraction: float
    peak_memory_bytes: int  # of the fullest rank


def peak_memory_bytes(device: torch.device) -> int:
    """On an accelerator, of its tensors; on the CPU, of the process's resident memory."""
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Tally:
    def __init__(self, config: ModelConfig, global_counts: Tensor, metrics: Sequence[str]) -> None:
        """`global_counts` holds the step's labelled tokens and its real ones, over all ranks."""
        self._config, self._layers = config, config.moe_layers
        self._global_counts, self._metrics = global_counts, metrics
        # float64 holds counts exactly, so everything can travel together.
        self._loss = global_counts.new_zeros((), dtype=torch.float64)
        self._router_sums = self._loss.new_zeros(len(self._layers), _USUAL + len(metrics))
        self._counts = self._loss.new_zeros(len(self._layers), config.moe.num_experts)
        self.replay_gap = self._loss.new_zeros(())  # this rank's worst

    def add(self, loss: Tensor | None, reports: Mapping[int, RouterReport]) -> None:
        """One forward pass of one stage."""
        if loss is not None:
            self._loss += loss
        if not reports:
            return
        # A stage's MoE layers are consecutive, so their rows take the same few launches in all.
        ordered = [reports[layer] for layer in sorted(reports)]
        first = self._layers.index(min(reports))
        rows = slice(first, first + len(ordered))
        columns = zip(
            *(
                (r.balance_loss, r.z_loss, r.entropy, r.dropped, *map(r.metrics.get, self._metrics))
                for r in ordered
            ),
            strict=True,
        )
        self._router_sums[rows].add_(torch.stack([torch.stack(c).double() for c in columns], 1))
        self._counts[rows].add_(torch.stack([report.counts for report in ordered]))
        for report in ordered:
            if report.replay_gap is not None:
                self.replay_gap = self.replay_gap.maximum(report.replay_gap)

    def over_all_ranks(self, squared_norm: Tensor) -> "StepSums":
        memory = self._loss.new_zeros(dist.get_world_size())
        memory[dist.get_rank()].fill_(peak_memory_bytes(memory.device))
        parts = [self._loss, squared_norm, self._router_sums, self._counts, memory]
        dist.all_reduce(flat := torch.cat([part.flatten() for part in parts]))
        sums = flat.split([part.numel() for part in parts])
        shaped = (total.view_as(part) for total, part in zip(sums, parts, strict=True))
        return StepSums(self._config, self._metrics, self._global_counts, *shaped)


class StepSums(NamedTuple):
    """Over all ranks, and still on the device."""

    config: ModelConfig
    metrics: Sequence[str]
    global_counts: Tensor
    loss: Tensor
    squared_norm: Tensor
    router_sums: Tensor  # by layer: balance loss, z-loss, entropy, dropped pairs, and `metrics`
    counts: Tensor  # [layers, E]
    memory: Tensor  # [ranks]

    def finite_losses(self) -> Tensor:
        return (self.loss + self.router_sums[:, :2].sum()).isfinite()

    def of_layer(self, layer: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Its counts, and the means of its router's own metrics."""
        row = self.config.moe_layers.index(layer)
        means = (self.router_sums[row, _USUAL:] / self.global_counts[1].clamp(min=1)).float()
        return self.counts[row].long(), dict(zip(self.metrics, means, strict=True))

    def read(self) -> StepTotals:
        """Waits for the device."""
        labelled, real = self.global_counts.tolist()
        by_layer = self.router_sums.cpu() / max(1, real)
        balance_loss, z_loss, _, dropped, *own = (by_layer.sum(0) / max(1, len(by_layer))).tolist()
        return StepTotals(
            tokens=real,
            loss=float(self.loss) / max(1, labelled),
            balance_loss=balance_loss,
            z_loss=z_loss,
            load=Load(self.config.moe_layers, self.counts.cpu().long()),
            entropies=by_layer[:, 2].tolist(),
            router_metrics=dict(zip(self.metrics, own, strict=True)),
            dropped_fraction=dropped / self.config.moe.top_k,
            peak_memory_bytes=int(self.memory.max()),
        )
