"""Expert tensor parallelism: several ranks each hold a slice of the same experts' width.

Every slice must see every token, so those ranks all-gather their tokens before the dispatch, and
reduce-scatter the partial outputs after the combine.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.expert.routing import pack
from meshmoe.trainer.parallel.mesh import Axis


@dataclass(frozen=True)
class ExpertTensorParallel(Dispatcher[Any, Any]):
    """Puts the collectives over `axis` around the `inner` dispatcher of the expert axis."""

    axis: Axis
    inner: Dispatcher

    @property
    def is_asynchronous(self) -> bool:  # type: ignore[override]
        return self.inner.is_asynchronous

    def send_in_fp8(self, cast: Fp8Cast) -> None:
        self.inner.send_in_fp8(cast)

    def dispatch(self, tokens: Tensor, routing: Routing, num_local_experts: int) -> Any:
        with record_function("dispatch"):
            rows = collectives.all_gather(tokens, self.axis, 0)
            packed = collectives.all_gather(pack(routing), self.axis, 0)
        ids, weights = packed.chunk(2, dim=1)
        num_pairs = None if routing.num_pairs is None else ids.numel()  # known only if dropless
        return self.inner.dispatch(rows, Routing(ids.long(), weights, num_pairs), num_local_experts)

    def compute(self, dispatched: Any, matrices: Matrices, backend: Backend) -> Any:
        return self.inner.compute(dispatched, matrices, backend)

    def combine(self, computed: Any) -> Tensor:
        out = self.inner.combine(computed)
        with record_function("combine"):
            return collectives.reduce_scatter(out, self.axis, 0)
