"""Spreads a layer's experts over the expert axis."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from models.moe.backends import Backend, Matrices, Routing
from models.moe.experts import Dispatcher, Experts
from trainer.parallel.dispatch.alltoall import AllToAll
from trainer.parallel.mesh import Axis

DISPATCHERS = {"alltoall": AllToAll}


def spread_experts(experts: Experts, mesh: DeviceMesh, axis: Axis, dispatcher: str) -> None:
    """Rank r of the axis holds the r-th run of experts. The weights must still be on meta."""
    for name, whole in list(experts.named_parameters()):
        own = whole.new_empty(len(whole) // axis.size, *whole.shape[1:]).detach()
        setattr(experts, name, nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)])))
    dispatch: Dispatcher = DISPATCHERS[dispatcher](axis)

    def with_own_experts(
        tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend
    ) -> Tensor:
        w_in, w_out = (matrix.to_local() for matrix in matrices[:2])  # type: ignore[attr-defined]
        return dispatch(tokens, routing, matrices._replace(w_in=w_in, w_out=w_out), backend)

    experts.dispatcher = with_own_experts
