"""The routed experts' weights, stacked, and the seam through which tokens reach them."""

from collections.abc import Callable

from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.models.kernels.postponed import Postponed
from meshmoe.models.layers.parameters import SpecModule
from meshmoe.models.moe.backends import Backend, Matrices, Routing, fused
from meshmoe.models.recomputation import needs_output, once

# The shared experts, [T, H] -> [T, H]: work that needs no other rank, to do while tokens travel.
Shared = Callable[[Tensor], Tensor] | None

# Takes tokens [T, H] and global expert ids to the experts, wherever they live, and runs the backend
# there. Returns one summed row a token, with the shared experts' output added.
Dispatcher = Callable[[Tensor, Routing, Matrices, Backend, Shared], Tensor]


def stay_local(
    tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend, shared: Shared
) -> Tensor:
    """The dispatcher of a rank that holds every expert."""
    out = backend(tokens, routing, matrices)
    return out if shared is None else out + shared(tokens)


class Experts(SpecModule):
    """The dispatcher runs inside this one forward, so FSDP gathers the weights once."""

    w_in: Tensor
    w_out: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.moe = moe = config.moe
        experts, width, hidden = moe.num_experts, config.expert_width, config.hidden_size
        parts = 2 if moe.gated else 1
        self.declare("w_in", {"expert": experts, "part": parts, "width": width, "hidden": hidden})
        self.declare("w_out", {"expert": experts, "hidden": hidden, "width": width})
        self.dispatcher: Dispatcher = stay_local
        self.backend: Backend = fused
        self.postponed: Postponed | None = None

    def forward(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor, shared: Shared
    ) -> Tensor:
        """tokens [T, H], ids and weights [T, K] -> [T, H]"""
        dtype, dropless = tokens.dtype, self.moe.capacity_factor is None
        w_in, w_out = self.w_in.to(dtype), self.w_out.to(dtype)
        matrices = Matrices(w_in, w_out, self.moe.activation, self.postponed, needs_output(self))
        # Recompute reuses the first pass's counts, so rounding must not change its routing.
        expert_ids = once(lambda: expert_ids)
        routing = Routing(expert_ids, weights, expert_ids.numel() if dropless else None)
        return self.dispatcher(tokens, routing, matrices, self.backend, shared)
