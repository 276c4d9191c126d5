"""Which elements of each parameter a rank holds. Working that out needs no process group.

The expert and tensor axes shard a parameter first, along the axes that it declares, and its module
computes with what is left as a plain tensor. Between uses, FSDP shards that again by rows.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshmoe.models.layers.module import ParameterSpec
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.errors import unused_parameter
from meshmoe.trainer.parallel.plans import Selection


@dataclass(frozen=True)
class Placement:
    """How one parameter is laid out over the ranks. The strings name axes of the `Layout`."""

    layout: Layout
    shape: tuple[int, ...]  # global, without padding
    rows: int  # the global first dimension, with the vocabulary's padding
    sharded_dims: tuple[tuple[int, str], ...]  # each with the expert or tensor axis that shards it
    sharded_over: str  # FSDP's axis
    replicated_over: str  # the data-parallel ranks that hold the same shard
    tensor_replicated_over: str  # the tensor ranks that hold the same shard

    @property
    def module_shape(self) -> tuple[int, ...]:
        """The shape that its module computes with, once FSDP has gathered it."""
        sizes = [self.rows, *self.shape[1:]]
        for dim, axis in self.sharded_dims:
            sizes[dim] //= self.layout.size(axis)
        return tuple(sizes)

    @property
    def fsdp_rows(self) -> int:
        """The rows of an FSDP shard. As with `torch.chunk`, the last ranks may have fewer."""
        return math.ceil(self.module_shape[0] / self.layout.size(self.sharded_over))

    @property
    def max_local_elements(self) -> int:
        """The elements of the largest shard, with its padding."""
        return self.fsdp_rows * math.prod(self.module_shape[1:])

    def local_region(self, rank: int) -> tuple[tuple[int, ...], int]:
        """Return the global offsets of a rank's shard, and how many of its rows are not padding."""
        layout, sizes = self.layout, self.module_shape
        offsets = [0] * len(sizes)
        for dim, axis in self.sharded_dims:
            offsets[dim] = layout.coordinate(axis, rank) * sizes[dim]
        start = offsets[0] + layout.coordinate(self.sharded_over, rank) * self.fsdp_rows
        stop = min(start + self.fsdp_rows, offsets[0] + sizes[0], self.shape[0])
        return (min(start, stop), *offsets[1:]), max(0, stop - start)

    def replica(self, rank: int) -> tuple[int, int]:
        """Return the rank's index among those that hold the same shard, and their number."""
        layout, outer, inner = self.layout, self.replicated_over, self.tensor_replicated_over
        index = layout.coordinate(outer, rank) * layout.size(inner) + layout.coordinate(inner, rank)
        return index, layout.size(outer) * layout.size(inner)


def place_all(model: nn.Module, job: Job, selection: Selection) -> dict[str, Placement]:
    """Place each parameter of a model that still has its global shapes."""
    specs = parameter_specs(model)
    return {
        name: _place(name, specs[name], tuple(weight.shape), job, selection)
        for name, weight in model.named_parameters()
    }


def _place(
    name: str, spec: ParameterSpec, shape: tuple[int, ...], job: Job, selection: Selection
) -> Placement:
    layout, rows, module = job.layout, shape[0], name.rpartition(".")[0]
    # `mesh_axes` maps the parameter's axes to the layout's axes that shard them.
    if module in selection.parallel_experts and "expert" in spec.axes:
        mesh_axes = {"expert": "expert", "width": "expert_tensor"}
        fsdp_axes = "alone", "expert_copies"
        if module in selection.efsdp_experts:
            fsdp_axes = "expert_fsdp", "expert_replicate"
        # An adapter's A or B may have no width, and then the expert-tensor ranks replicate it.
        tensor_replicas = "alone" if "width" in spec.axes else "expert_tensor"
    else:
        mesh_axes = {"vocabulary": "tensor"}
        if selection.tensor.is_sharded(module):
            mesh_axes |= {"heads": "tensor", "kv_heads": "key_value", "width": "tensor"}
        fsdp_axes = "fsdp", "replicate"
        if is_within(name, selection.ignored):
            fsdp_axes = "alone", "dense_copies"
        if "kv_heads" in spec.axes and "kv_heads" in mesh_axes:
            tensor_replicas = "kv_replicas"  # with fewer KV heads than ranks, several hold each
        elif any(axis in mesh_axes for axis in spec.axes):
            tensor_replicas = "alone"
        else:
            tensor_replicas = "tensor"
        if spec.axes[0] == "vocabulary":
            rows += -rows % (job.config.model.make_vocab_size_divisible_by * layout.tensor)
    sharded_dims = tuple(
        (dim, mesh_axes[axis])
        for dim, axis in enumerate(spec.local_axes)
        if axis in mesh_axes and layout.size(mesh_axes[axis]) > 1
    )
    return Placement(layout, shape, rows, sharded_dims, *fsdp_axes, tensor_replicas)


def local(tensor: Tensor) -> Tensor:
    """Return a DTensor's local shard, or a plain tensor as it is, detached and not copied."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@dataclass(frozen=True)
class ParameterShard:
    """This rank's shard of one parameter.

    `weight` and `grad` leave out the vocabulary's padding, so only the model ever sees that.
    """

    name: str
    spec: ParameterSpec
    parameter: nn.Parameter
    placement: Placement
    offsets: tuple[int, ...]  # where the shard starts in the global tensor
    rows: int  # without padding
    replica: int  # this rank's index among those that hold the same shard
    replicas: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self.placement.shape

    @property
    def counted(self) -> bool:
        """Whether this is the one replica that counts towards a global norm."""
        return self.replica == 0

    @property
    def weight(self) -> Tensor:
        return local(self.parameter)[: self.rows]

    @property
    def grad(self) -> Tensor:
        if self.parameter.grad is None:
            raise unused_parameter(self.name)
        return local(self.parameter.grad)[: self.rows]

    def zero_grad(self) -> None:
        """Make the gradient zero, for a step in which no rank has used the parameter."""
        if self.parameter.grad is None:
            self.parameter.grad = torch.zeros_like(self.parameter)
        else:
            self.grad.zero_()

    def slice_of(self, unsharded: Tensor) -> Tensor:
        """Return this rank's slice of a tensor that has the parameter's global shape."""
        region = zip(self.offsets, self.weight.shape, strict=True)
        return unsharded[tuple(slice(start, start + size) for start, size in region)]
