"""Expert-tensor parallelism: ranks that hold slices of the same experts pool their tokens."""

from dataclasses import dataclass

from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.experts import Dispatcher, Shared
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.expert.routes import pack
from meshmoe.trainer.parallel.mesh import Axis


@dataclass(frozen=True)
class ByWidth:
    """Each rank sends all the tokens on to its own slices, and their owners add the results."""

    axis: Axis
    inner: Dispatcher

    def __call__(
        self, tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend, shared: Shared
    ) -> Tensor:
        with record_function("dispatch"):
            rows = collectives.gather(tokens, self.axis, 0)
            choices = collectives.gather(pack(routing.expert_ids, routing.weights), self.axis, 0)
        ids, weights = choices.chunk(2, dim=1)
        pairs = None if routing.num_pairs is None else ids.numel()  # known only with no dropping
        out = self.inner(rows, Routing(ids.long(), weights, pairs), matrices, backend, None)
        with record_function("combine"):
            out = collectives.scatter_sum(out, self.axis, 0)
        return out if shared is None else out + shared(tokens)
