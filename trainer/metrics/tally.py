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


@dataclass(frozen=True)
class StepTotals:
    """The same on every rank. Losses are means over tokens, and the router's over layers too."""

    tokens: int
    loss: float
    balance_loss: float
    z_loss: float
    squared_norm: float
    expert_counts: Tensor  # [layers, E], int64, on the host
    dropped_fraction: float
    peak_memory_bytes: int  # of the fullest rank

    @property
    def expert_imbalance(self) -> float:
        """The busiest expert over the mean, in the layer where that is worst."""
        counts = self.expert_counts.double()
        return float((counts.amax(1) / counts.mean(1)).max())


def peak_memory_bytes(device: torch.device) -> int:
    """On an accelerator, of its tensors; on the CPU, of the process's resident memory."""
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Tally:
    def __init__(self, config: ModelConfig, global_counts: Tensor) -> None:
        """`global_counts` holds the step's labelled tokens and its real ones, over all ranks."""
        self._config, self._global_counts = config, global_counts
        # float64 holds counts exactly, so everything can travel together.
        self._losses = global_counts.new_zeros(3, dtype=torch.float64)
        self._counts = self._losses.new_zeros(config.num_layers, config.moe.num_experts)
        self.replay_gap = self._losses.new_zeros(())  # this rank's worst

    def add(self, loss: Tensor, reports: Mapping[int, RouterReport]) -> None:
        self._losses[0] += loss
        for layer, report in reports.items():
            self._losses[1:] += torch.stack([report.balance_loss, report.z_loss])
            self._counts[layer] += report.counts
            if report.replay_gap is not None:
                self.replay_gap = self.replay_gap.maximum(report.replay_gap)

    def over_all_ranks(self, squared_norm: Tensor) -> StepTotals:
        memory = self._losses.new_zeros(dist.get_world_size())
        memory[dist.get_rank()] = peak_memory_bytes(memory.device)
        parts = [self._losses, squared_norm[None], self._counts.flatten(), memory]
        dist.all_reduce(sums := torch.cat(parts))
        sums = torch.cat([sums, self._global_counts]).cpu()  # the step's one wait for the device
        losses, squared_norm, counts, memory, totals = sums.split([*map(len, parts), 2])
        labelled, real = totals.clamp(min=1).tolist()
        routed = real * self._config.num_layers
        return StepTotals(
            tokens=int(totals[1]),
            loss=float(losses[0]) / labelled,
            balance_loss=float(losses[1]) / routed,
            z_loss=float(losses[2]) / routed,
            squared_norm=float(squared_norm),
            expert_counts=counts.view_as(self._counts).long(),
            dropped_fraction=1 - float(counts.sum()) / (routed * self._config.moe.top_k),
            peak_memory_bytes=int(memory.max()),
        )
