"""Where each parameter's elements live. It needs no ranks.

The expert and tensor axes cut a parameter first, and a module then holds a plain tensor of what is
left. FSDP cuts that again, by rows, between uses.
"""

import math
from dataclasses import dataclass

from torch import nn

from meshmoe.models.layers.parameters import ParameterSpec, parameter_specs
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.parallel.plans import Selection


@dataclass(frozen=True)
class Placement:
    layout: Layout
    shape: tuple[int, ...]  # of the whole, without padding
    rows: int  # with the vocabulary's padding
    cuts: tuple[tuple[int, str], ...]  # dimensions, each with the axis that cuts it evenly
    sharded_over: str  # FSDP's axis
    replicated_over: str  # the ranks that read other tokens, and hold the same part
    alike_over: str  # the tensor ranks that hold the same part

    @property
    def module_shape(self) -> tuple[int, ...]:
        """As its module computes with it."""
        sizes = [self.rows, *self.shape[1:]]
        for dim, axis in self.cuts:
            sizes[dim] //= self.layout.size(axis)
        return tuple(sizes)

    @property
    def most_elements(self) -> int:
        """Of any rank's part, with its padding."""
        rows, *others = self.module_shape
        return -(-rows // self.layout.size(self.sharded_over)) * math.prod(others)

    def box(self, rank: int) -> tuple[tuple[int, ...], int]:
        """Where the rank's part starts in the whole, and how many of its rows are not padding."""
        layout, sizes = self.layout, self.module_shape
        offsets = [0] * len(sizes)
        for dim, axis in self.cuts:
            offsets[dim] = layout.coordinate(axis, rank) * sizes[dim]
        chunk = -(-sizes[0] // layout.size(self.sharded_over))  # as torch.chunk: the last is short
        start = offsets[0] + layout.coordinate(self.sharded_over, rank) * chunk
        stop = min(start + chunk, offsets[0] + sizes[0], self.shape[0])
        return (min(start, stop), *offsets[1:]), max(0, stop - start)

    def replica(self, rank: int) -> tuple[int, int]:
        """The rank's number among those that hold the same part, and how many do."""
        outer, inner = (self.layout.lines[a] for a in (self.replicated_over, self.alike_over))
        return outer.coordinate(rank) * inner.size + inner.coordinate(rank), outer.size * inner.size


def place_all(model: nn.Module, job: Job, selection: Selection) -> dict[str, Placement]:
    """`model` is not yet cut."""
    specs, named = parameter_specs(model), model.named_parameters()
    return {name: _place(name, specs[name], (*w.shape,), job, selection) for name, w in named}


def _place(
    name: str, spec: ParameterSpec, shape: tuple[int, ...], job: Job, selection: Selection
) -> Placement:
    layout, rows, module = job.layout, shape[0], name.rpartition(".")[0]
    cuts: dict[int, str] = {}
    alike = "alone"
    if module in selection.spread_experts:
        cuts = {spec.axes.index("expert"): "expert", spec.axes.index("width"): "expert_tensor"}
        sharded = module in selection.sharded_experts
        axes = ("expert_fsdp", "expert_replicate") if sharded else ("alone", "expert_copies")
    else:
        ignored = is_within(name, selection.ignored)
        axes = ("alone", "dense_copies") if ignored else ("fsdp", "replicate")
        if spec.axes[0] == "vocabulary":
            cuts = {0: "tensor"}
            rows += -rows % (job.config.model.make_vocab_size_divisible_by * layout.tensor)
        elif module in selection.tensor.rowwise and len(shape) == 2:
            cuts = {1: "tensor"}
        elif spec.axes[0] not in ("heads", "width") or not selection.tensor.cuts(
            module.rpartition(".")[0]
        ):
            alike = "tensor"
        elif module.endswith((".k_proj", ".k_norm", ".v_proj")):
            cuts, alike = {0: "key_value"}, "twins"
        else:
            cuts = {0: "tensor"}
    used = tuple((dim, axis) for dim, axis in cuts.items() if layout.size(axis) > 1)
    return Placement(layout, shape, rows, used, *axes, alike)
