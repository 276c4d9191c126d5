"""Gives an MoE layer its place on the expert axis, a dispatcher, a backend and a count pool."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from models.moe.backends import BACKENDS, Backend, Matrices, Routing
from models.moe.balance import CountPool, per_micro_batch
from models.moe.experts import Dispatcher, Experts, Shared, stay_local
from trainer.config.run import RunConfig
from trainer.parallel.dispatch.allgather import AllGather
from trainer.parallel.dispatch.alltoall import AllToAll
from trainer.parallel.dispatch.megablocks import megablocks_backend, megablocks_dispatcher
from trainer.parallel.mesh import Axis


def spread_experts(experts: Experts, mesh: DeviceMesh) -> None:
    """Rank r of the axis holds the r-th run of experts. The weights must still be on meta."""
    for name, whole in list(experts.named_parameters()):
        own = whole.new_empty(len(whole) // mesh.size(), *whole.shape[1:]).detach()
        setattr(experts, name, nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)])))


def connect_experts(experts: Experts, config: RunConfig, axis: Axis | None) -> None:
    """`axis` is the one that they are spread over, if any."""
    if config.ep_plan.backend != "megablocks":
        experts.backend = BACKENDS[config.ep_plan.backend]
    elif config.ep_plan.dispatcher != "megablocks":  # which brings its own
        held = config.model.moe.num_experts // (axis.size if axis else 1)
        experts.backend = megablocks_backend(config.model, held)
    dispatch = build_dispatcher(config, axis)

    def with_own_experts(
        tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend, shared: Shared
    ) -> Tensor:
        w_in, w_out = (m.to_local() if isinstance(m, DTensor) else m for m in matrices[:2])
        return dispatch(tokens, routing, matrices._replace(w_in=w_in, w_out=w_out), backend, shared)

    experts.dispatcher = with_own_experts if axis else dispatch


def build_dispatcher(config: RunConfig, axis: Axis | None) -> Dispatcher:
    plan = config.ep_plan
    if plan.dispatcher == "megablocks":
        return megablocks_dispatcher(config.model, axis)
    if axis is None:
        return stay_local
    if plan.dispatcher == "allgather":
        return AllGather(axis)
    return AllToAll(axis, plan.num_chunks if plan.dispatcher == "mc2" else 1)


def pool_over(axis: Axis) -> CountPool:
    """Pools the micro-batches that the ranks of `axis` run together."""

    def pool(counts: Tensor) -> Tensor:
        dist.all_reduce(total := per_micro_batch(counts), group=axis.group)
        return total

    return pool
