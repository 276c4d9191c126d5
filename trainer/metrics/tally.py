"""A step's sums, kept on the device and added over all ranks in one collective."""

import resource
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from models.config import ModelConfig
from models.context import RouterReport
from trainer.metrics.load import Load


@dataclass(frozen=True)
class StepTotals:
    """The same on every rank. Losses are means over tokens, and the router's over layers too."""

    tokens: int
    loss: float
    balance_loss: float
    z_loss: float
    squared_norm: float
    load: Load
    entropies: list[float]  # of a token's scores, by MoE layer
    dropped_fraction: float
    peak_memory_bytes: int  # of the fullest rank


def peak_memory_bytes(device: torch.device) -> int:
    """On an accelerator, of its tensors; on the CPU, of the process's resident memory."""
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Tally:
    def __init__(self, config: ModelConfig, global_counts: Tensor) -> None:
        """`global_counts` holds the step's labelled tokens and its real ones, over all ranks."""
        self._layers, self._top_k = config.moe_layers, config.moe.top_k
        self._global_counts = global_counts
        # float64 holds counts exactly, so everything can travel together.
        self._loss = global_counts.new_zeros(1, dtype=torch.float64)
        self._router_sums = self._loss.new_zeros(len(self._layers), 4)
        self._counts = self._loss.new_zeros(len(self._layers), config.moe.num_experts)
        self.replay_gap = self._loss.new_zeros(())  # this rank's worst

    def add(self, loss: Tensor, reports: Mapping[int, RouterReport]) -> None:
        self._loss += loss
        for row, report in enumerate(reports[layer] for layer in self._layers):
            sums = report.balance_loss, report.z_loss, report.entropy, report.dropped.double()
            self._router_sums[row] += torch.stack(sums)
            self._counts[row] += report.counts
            if report.replay_gap is not None:
                self.replay_gap = self.replay_gap.maximum(report.replay_gap)

    def over_all_ranks(self, squared_norm: Tensor) -> StepTotals:
        memory = self._loss.new_zeros(dist.get_world_size())
        memory[dist.get_rank()] = peak_memory_bytes(memory.device)
        parts = [self._loss, squared_norm, self._router_sums, self._counts, memory]
        dist.all_reduce(sums := torch.cat([part.flatten() for part in parts]))
        sums = torch.cat([sums, self._global_counts]).cpu()  # the step's one wait for the device
        sizes = [part.numel() for part in parts]
        loss, squared_norm, router_sums, counts, memory, totals = sums.split([*sizes, 2])
        labelled, real = totals.clamp(min=1).tolist()
        by_layer = router_sums.view_as(self._router_sums) / real
        balance_loss, z_loss, _, dropped = (by_layer.sum(0) / max(1, len(by_layer))).tolist()
        return StepTotals(
            tokens=int(totals[1]),
            loss=float(loss) / labelled,
            balance_loss=balance_loss,
            z_loss=z_loss,
            squared_norm=float(squared_norm),
            load=Load(self._layers, counts.view_as(self._counts).long()),
            entropies=by_layer[:, 2].tolist(),
            dropped_fraction=dropped / self._top_k,
            peak_memory_bytes=int(memory.max()),
        )
