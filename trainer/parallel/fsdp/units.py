"""Applies FSDP2 (Zhao et al., 2023), and schedules each unit's all-gather and reduce-scatter.

Dense parameters are sharded over the fsdp axis. Expert-parallel ones are units of their own, on the
mesh of the ranks that hold the same experts.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    share_comm_ctx,
)

from meshmoe.models.layers.module import style_of
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.plans import FsdpPlanConfig
from meshmoe.trainer.parallel.fsdp.gloo import PairwiseReduceScatter
from meshmoe.trainer.parallel.fsdp.halves import ShardWithoutUpperHalf
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.placement import ParameterShard
from meshmoe.trainer.parallel.plans import Selection

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_resident(name: str, job: Job, selection: Selection) -> bool:
    """Return whether a parameter stays outside FSDP."""
    # With a single rank and the default plan, FSDP would only make copies.
    default_plan, layout = job.config.fsdp_plan == FsdpPlanConfig(), job.layout
    if is_within(name, selection.parallel_experts):
        return default_plan and layout.size("expert_copies") == 1
    return is_within(name, selection.ignored) or (default_plan and layout.size("dense_copies") == 1)


def reuses_gathered_weights(job: Job) -> bool:
    """Return whether FSDP's gathered bf16 weights stand in for the upper half of their masters."""
    config = job.config
    lasts = config.parallel.keep_weights_gathered is True and not config.fsdp_plan.cpu_offload
    return config.optimizer.reuse_fp32_param and lasts and job.param_dtype == "bf16"


def share_buffers(stages: Iterable["Units"]) -> None:
    """Make a rank's stages share FSDP's streams, so that they keep one reduce-scatter buffer."""
    share_comm_ctx([units.by_name[""] for units in stages if units.by_name])


class Units:
    """The FSDP units of one model. The root is named ''."""

    def __init__(self, model: nn.Module, job: Job, meshes: Meshes, selection: Selection) -> None:
        self._job, self._plan = job, job.config.fsdp_plan
        self._keep_gathered = job.config.parallel.keep_weights_gathered is True
        self._model, self._rank, self._holds_masters = model, meshes.rank, False
        self.by_name: dict[str, Any] = {}
        self.resident = [
            name for name, _ in model.named_parameters() if is_resident(name, job, selection)
        ]
        if len(self.resident) < len(list(model.parameters())):
            self._apply(model, meshes, selection)

    def _apply(self, model: nn.Module, meshes: Meshes, selection: Selection) -> None:
        # It warns of writing to a unit's output in place, which the decoder never does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        resident_experts = [
            name for name in selection.parallel_experts if is_resident(name, self._job, selection)
        ]
        mesh_of = dict.fromkeys(
            ["", *selection.units], meshes.fsdp_device_mesh("replicate", "fsdp")
        )
        efsdp_mesh = meshes.fsdp_device_mesh("expert_replicate", "expert_fsdp")
        replicated_mesh = meshes.fsdp_device_mesh("expert_copies", "alone")
        for name in selection.parallel_experts:
            sharded = name in selection.efsdp_experts
            mesh_of[name] = efsdp_mesh if sharded else replicated_mesh
        mesh_of = {name: mesh for name, mesh in mesh_of.items() if name not in resident_experts}
        order = [name for name, _ in model.named_modules() if name in mesh_of]
        ignored = {model.get_parameter(name) for name in self.resident}
        if any(one.dtype == torch.uint8 for one in set(model.parameters()) - ignored):
            compat.require_fsdp_for_bytes()
        # The root's backward follows its forward at once, so it would only be gathered again.
        reshards = {name: bool(name) and self._reshards(mesh_of[name]) for name in order}
        for name in reversed(order):  # a unit takes what the units inside it have left
            reshard = reshards[name] and not is_within(name, selection.hooks)
            self._shard(model.get_submodule(name), not name, mesh_of[name], reshard, ignored)

        self.by_name = {name: model.get_submodule(name) for name in order}
        for hook in selection.hooks:
            inside = [name for name in order if is_within(name, [hook])]
            self._hook(
                model.get_submodule(hook), inside, [name for name in inside if reshards[name]]
            )
        self._prefetch(model, order)

    def _reshards(self, mesh: DeviceMesh) -> bool:
        if self._plan.reshard_after_forward != "auto":
            return bool(self._plan.reshard_after_forward)
        return not self._keep_gathered and (mesh.shape[-1] > 1 or self._plan.cpu_offload)

    def _shard(
        self, module: Any, root: bool, mesh: DeviceMesh, reshard: bool, ignored: set[nn.Parameter]
    ) -> None:
        plan = self._plan
        precision = MixedPrecisionPolicy(
            param_dtype=DTYPES[self._job.param_dtype],
            reduce_dtype=DTYPES[plan.reduce_dtype],
            cast_forward_inputs=plan.cast_forward_inputs,
        )
        if plan.output_dtype and not root and not style_of(module).fp32_output:
            precision = dataclasses.replace(precision, output_dtype=DTYPES[plan.output_dtype])
        pinned = mesh.device_type != "cpu"
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=reshard,
            mp_policy=precision,
            offload_policy=CPUOffloadPolicy(pinned) if plan.cpu_offload else OffloadPolicy(),
            ignored_params=ignored,
        )
        # The loss is already divided by the step's global count, so gradients are plain sums.
        # FSDP's mean would divide experts and dense weights by different numbers. A lone rank has
        # nothing to divide, and would pay for a copy.
        module.set_force_sum_reduction_for_comms(True)
        if mesh.size() > 1:
            module.set_gradient_divide_factor(1.0)
        if mesh.shape[-1] > 1 and dist.get_backend(mesh.get_group(mesh.ndim - 1)) == "gloo":
            module.set_custom_reduce_scatter(PairwiseReduceScatter())

    def _hook(self, module: nn.Module, gathered: list[str], freed: list[str]) -> None:
        """Gather the units inside `module` together before it runs, and reshard them after."""

        def gather(*_: object) -> None:
            for name in gathered:
                self.by_name[name].unshard(async_op=True)  # the unit's own forward waits for it

        def free(*_: object) -> None:
            for name in freed:
                self.by_name[name].reshard()

        # Recompute may run the module again, and then the backward pass is in charge.
        module.register_forward_pre_hook(lambda *_: None if compat.in_backward() else gather())
        module.register_forward_hook(lambda *_: None if compat.in_backward() else free())

    def _prefetch(self, model: nn.Module, order: list[str]) -> None:
        """Tell each unit which units to all-gather ahead, in forward and in backward."""
        forward = [self.by_name[name] for name in order]
        # Backward also reaches a unit before those inside it, but siblings come last to first.
        paths = {name: [-i for i, o in enumerate(order) if is_within(name, [o])] for name in order}
        backward = [self.by_name[name] for name in sorted(order, key=paths.__getitem__)]
        for index, unit in enumerate(backward):
            ahead = backward[index + 1 : index + 1 + self._plan.num_to_backward_prefetch]
            # An empty list would mean FSDP's own prefetch; the unit itself means none.
            unit.set_modules_to_backward_prefetch(ahead or [unit])

        def look_ahead(count: int) -> None:
            for index, unit in enumerate(forward):
                unit.set_modules_to_forward_prefetch(forward[index + 1 : index + 1 + count])

        # Prefetch only in the first forward pass: a recomputed one would gather finished units.
        ahead_count = self._plan.num_to_forward_prefetch
        model.register_forward_pre_hook(lambda *_: look_ahead(ahead_count), prepend=True)
        model.register_forward_hook(lambda *_: look_ahead(0))

    def begin_step(self) -> None:
        """Start the first all-gathers early, if `fsdp_plan.pregather` asks for it."""
        if self._plan.pregather and not reuses_gathered_weights(self._job):
            for unit in list(self.by_name.values())[:2]:
                unit.unshard(async_op=True)

    def begin_micro_batch(self, *, last: bool, deferring: bool = False) -> None:
        """Set up the next backward pass. If `deferring`, reducing is left to `finish_deferred`."""
        if (root := self.by_name.get("")) is None:
            return
        root.set_is_last_backward(last and not deferring)
        if deferring:
            self._set_reshard_after_backward(root, last=last)
            root.set_requires_gradient_sync(False)
        elif self._keep_gathered:
            self._set_reshard_after_backward(root, last=last)
            root.set_requires_gradient_sync(last)
        else:
            root.set_requires_all_reduce(last)  # HSDP's replicas all-reduce once a step

    def finish_deferred(self, *, last: bool) -> None:
        """Reduce a micro-batch's gradients, now that its deferred wgrads have been computed.

        HSDP's all-reduce runs every time: FSDP's partial sum needs the same parameters in each.
        """
        if (root := self.by_name.get("")) is not None:
            self._set_reshard_after_backward(root, last=last)
            if self._job.param_dtype != self._plan.reduce_dtype:
                # A reduction takes one dtype, and the gradients that came earlier are upcast.
                root.set_is_last_backward(False)
                root.set_requires_gradient_sync(False)
                compat.finish_fsdp_backward(root)
            root.set_is_last_backward(last)
            root.set_requires_gradient_sync(last or not self._keep_gathered)
            compat.finish_fsdp_backward(root)

    def _set_reshard_after_backward(self, root: Any, *, last: bool) -> None:
        root.set_reshard_after_backward(
            not self._keep_gathered or (last and not self._holds_masters)
        )

    @contextlib.contextmanager
    def reusing_masters(self, shards: Iterable[ParameterShard]) -> Iterator[None]:
        """Run a step's passes with only the low halves of the masters, if the config says so.

        Each unit is gathered first, and stays so until its masters are whole again. One unit at a
        time has both.
        """
        if not (self.by_name and reuses_gathered_weights(self._job)):
            yield
            return
        resident = set(self.resident)
        owned: dict[str, list[ParameterShard]] = {name: [] for name in self.by_name}
        for shard in shards:
            if shard.name not in resident and shard.parameter.dtype == torch.float32:
                owner = next(n for n in reversed(owned) if not n or is_within(shard.name, [n]))
                owned[owner].append(shard)
        split: dict[str, list[ShardWithoutUpperHalf]] = {}
        for name, unit in self.by_name.items():
            unit.reshard()  # what is gathered already would not be the master's upper half
            split[name] = [ShardWithoutUpperHalf(shard) for shard in owned[name]]
            unit.unshard()
            for one in split[name]:
                one.free()
        self._holds_masters = True
        yield
        self._holds_masters = False
        for name, unit in self.by_name.items():
            for one in split.pop(name):
                one.restore(self._model.get_parameter(one.shard.name), self._rank)
            unit.reshard()

    def unshard_all(self) -> None:
        """Gather every unit now, so that no pass has to."""
        for handle in [unit.unshard(async_op=True) for unit in self.by_name.values()]:
            handle.wait()

    def reshard_all(self) -> None:
        """Free the units that a forward pass with no backward pass has left gathered."""
        for unit in self.by_name.values():
            unit.reshard()
