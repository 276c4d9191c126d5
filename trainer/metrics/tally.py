"""Accumulates a step's metrics on the device, and all-reduces them in one collective.

A `Tally` sums one rank's micro-batches. Its `all_reduce` gives `StepSums`, which stay on the
device, so the optimizer step needs no host sync. `StepSums.read` copies them to the host as
`StepTotals` when the run next logs. Each token is counted on exactly one rank, so a plain sum over
all ranks is right in every layout.
"""

import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext, RouterReport
from meshmoe.trainer.metrics.load import Load
from meshmoe.trainer.metrics.parts import PendingParts

_BUILT_IN_SUMS = 4  # every router reports its balance loss, z-loss, entropy and dropped tokens


@dataclass(frozen=True)
class StepTotals:
    """A step's global metrics. Losses are means over tokens, the auxiliary ones over layers too."""

    tokens: int
    loss: float
    mtp_loss: float | None  # None: the model has no MTP layers
    objective_metrics: dict[str, float]  # such as DPO's reward margin
    balance_loss: float
    z_loss: float
    load: Load
    entropies: list[float]  # the mean entropy of a token's scores, for each MoE layer
    router_metrics: dict[str, float]  # those of a custom router
    dropped_fraction: float
    peak_memory_bytes: int  # the maximum over ranks


def peak_memory_bytes(device: torch.device) -> int:
    """Return the peak of allocated tensors on an accelerator, or of resident memory on a CPU."""
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Tally:
    """One rank's running sums over the micro-batches of a step."""

    def __init__(
        self,
        config: ModelConfig,
        global_counts: Tensor,
        metrics: Sequence[str],
        objective_metrics: Sequence[str] = (),
    ) -> None:
        """Start at zero.

        `global_counts` is `Objective.count` over all ranks. `metrics` names a custom router's.
        """
        self._config, self._layers = config, config.moe_layers
        self._global_counts, self._metrics = global_counts, metrics
        # float64 holds counts exactly, so counts and losses fit in one all-reduce.
        self._loss = global_counts.new_zeros((), dtype=torch.float64)
        self._mtp_loss = torch.zeros_like(self._loss)
        self._objective_metrics = objective_metrics
        self._objective_sums = self._loss.new_zeros(len(objective_metrics))
        self._router_sums = self._loss.new_zeros(len(self._layers), _BUILT_IN_SUMS + len(metrics))
        self._counts = self._loss.new_zeros(len(self._layers), config.moe.num_experts)
        self.replay_gap = self._loss.new_zeros(())  # the local maximum, for `verify`
        self.parts: PendingParts | None = None  # of a vision-language model

    def add(self, loss: Tensor | None, context: PassContext) -> None:
        """Add one forward pass of one stage: any summed losses, and its routers' reports."""
        if loss is not None:
            self._loss += loss
        if context.mtp_loss is not None:
            self._mtp_loss += context.mtp_loss
        if context.metrics:
            self._objective_sums += torch.stack(
                [context.metrics[n] for n in self._objective_metrics]
            )
        if not (reports := context.reports):
            return
        # A stage's MoE layers are consecutive, so a few kernel launches update all of their rows.
        ordered = [reports[layer] for layer in sorted(reports)]
        first = self._layers.index(min(reports))
        rows = slice(first, first + len(ordered))
        per_layer = [self._sums_in(report) for report in ordered]
        columns = [torch.stack(column).double() for column in zip(*per_layer, strict=True)]
        self._router_sums[rows].add_(torch.stack(columns, 1))
        self._counts[rows].add_(torch.stack([report.counts for report in ordered]))
        self.add_replay(context)

    def add_replay(self, context: PassContext) -> None:
        """Note how far a pass's forced expert choices were from its routers' own."""
        for report in context.reports.values():
            if report.replay_gap is not None:
                self.replay_gap = self.replay_gap.maximum(report.replay_gap)

    def _sums_in(self, report: RouterReport) -> list[Tensor]:
        custom = [report.metrics[name] for name in self._metrics]
        return [report.balance_loss, report.z_loss, report.entropy, report.dropped, *custom]

    def all_reduce(self, squared_norm: Tensor) -> "StepSums":
        """All-reduce the sums, together with the local part of the squared gradient norm."""
        # Each rank fills one slot, so the sum also gathers every rank's peak memory.
        memory = self._loss.new_zeros(dist.get_world_size())
        memory[dist.get_rank()].fill_(peak_memory_bytes(memory.device))
        # Rank 0's counts go along, for any ranks that run only the vision encoder.
        parts = [self._global_counts if dist.get_rank() == 0 else self._loss.new_zeros(3)]
        parts += [self._loss, self._mtp_loss, squared_norm, self._router_sums, self._counts, memory]
        parts.append(self._objective_sums)
        flat = torch.cat([part.flatten() for part in parts])
        dist.all_reduce(flat)
        sums = flat.split([part.numel() for part in parts])
        shaped = (total.view_as(part) for total, part in zip(sums, parts, strict=True))
        names = self._metrics, self._objective_metrics
        return StepSums(self._config, *names, *shaped)


class StepSums(NamedTuple):
    """A step's sums over all ranks, still on the device."""

    config: ModelConfig
    metrics: Sequence[str]
    objective_metrics: Sequence[str]
    global_counts: Tensor
    loss: Tensor
    mtp_loss: Tensor
    squared_norm: Tensor
    router_sums: Tensor  # a row for each MoE layer: the built-in sums, then `metrics`
    counts: Tensor  # [layers, E]
    memory: Tensor  # [ranks]
    objective_sums: Tensor

    def finite_losses(self) -> Tensor:
        """Return whether all the losses are finite, as a device tensor."""
        return (self.loss + self.mtp_loss + self.router_sums[:, :2].sum()).isfinite()

    def of_layer(self, layer: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a layer's tokens per expert, and the means of its custom router metrics."""
        row = self.config.moe_layers.index(layer)
        means = (
            self.router_sums[row, _BUILT_IN_SUMS:] / self.global_counts[1].clamp(min=1)
        ).float()
        return self.counts[row].long(), dict(zip(self.metrics, means, strict=True))

    def read(self) -> StepTotals:
        """Copy the sums to the host, which waits for the device, and turn them into means."""
        labelled, tokens, mtp_labels = map(int, self.global_counts.tolist())
        mtp_loss = float(self.mtp_loss) / max(1, mtp_labels) if self.config.mtp.num_layers else None
        by_layer = self.router_sums.cpu() / max(1, tokens)
        means = by_layer.sum(0) / max(1, len(by_layer))
        balance_loss, z_loss, _, dropped, *custom = means.tolist()
        objective_means = (self.objective_sums.cpu() / max(1, labelled)).tolist()
        return StepTotals(
            tokens=tokens,
            loss=float(self.loss) / max(1, labelled),
            mtp_loss=mtp_loss,
            objective_metrics=dict(zip(self.objective_metrics, objective_means, strict=True)),
            balance_loss=balance_loss,
            z_loss=z_loss,
            load=Load(self.config.moe_layers, self.counts.cpu().long()),
            entropies=by_layer[:, 2].tolist(),
            router_metrics=dict(zip(self.metrics, custom, strict=True)),
            dropped_fraction=dropped / self.config.moe.top_k,
            peak_memory_bytes=int(self.memory.max()),
        )
