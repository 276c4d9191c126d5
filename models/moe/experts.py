"""The routed experts' weights, stacked, and the seam through which tokens reach them."""

from collections.abc import Callable

from torch import Tensor

from models.config import ModelConfig
from models.moe.backends import Backend, Matrices, Routing, fused
from models.parameters import SpecModule

# Takes tokens [T, H] and global expert ids to the experts, wherever they live, runs the backend
# there, and returns one summed row a token.
Dispatcher = Callable[[Tensor, Routing, Matrices, Backend], Tensor]


def stay_local(tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend) -> Tensor:
    """The dispatcher of a rank that holds every expert."""
    return backend(tokens, routing, matrices)


class Experts(SpecModule):
    """The dispatcher runs inside this one forward, so FSDP gathers the weights once."""

    w_in: Tensor
    w_out: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        experts, width = config.moe.num_experts, config.moe.ffn_hidden_size
        hidden = config.hidden_size
        self.declare("w_in", {"expert": experts, "part": 2, "width": width, "hidden": hidden})
        self.declare("w_out", {"expert": experts, "hidden": hidden, "width": width})
        self.dispatcher: Dispatcher = stay_local
        self.backend: Backend = fused

    def forward(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """tokens [T, H], ids and weights [T, K] -> [T, H]"""
        matrices = Matrices(self.w_in.to(tokens.dtype), self.w_out.to(tokens.dtype))
        routing = Routing(expert_ids, weights, expert_ids.numel())
        return self.dispatcher(tokens, routing, matrices, self.backend)
