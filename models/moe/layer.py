"""The sparse MoE layer (Shazeer et al., 2017), with optional shared experts (Dai et al., 2024)."""

from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.matmul import STANDARD_MATMUL
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.layers.module import Module, ParallelStyle, last_summand, runs_only
from meshmoe.models.moe.backends import Backend, Matrices, Routing, fused
from meshmoe.models.moe.dispatcher import Dispatcher, LocalDispatcher, SharedExperts
from meshmoe.models.moe.router import make_router
from meshmoe.models.recomputation import needs_output, once

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime


class MoE(Module):
    """Routes each token to its top-k experts, and sums their outputs. [B, S, H] -> [B, S, H]"""

    parallel_style = ParallelStyle(tensor="moe")

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.router = make_router(config, layer)
        self.experts = Experts(config)
        moe, self.shared = config.moe, None
        if moe.num_shared_experts:
            width = config.shared_width
            self.shared = FeedForward(config, width, output_gate=moe.shared_expert_gate)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        with record_function("router"):
            expert_ids, weights = self.router(x, context)
        rows = (tensor.flatten(0, 1) for tensor in (x, expert_ids, weights))
        with record_function("experts"):
            return self.experts(*rows, self.shared).view(x.shape)

    def last_summand(self) -> nn.Module | None:
        return last_summand(self.experts) if runs_only(self, MoE.forward) else None


class Experts(Module):
    """The routed experts' stacked weights. Under expert parallelism it holds the local ones.

    Dispatch, compute and combine all run inside one `forward`, so FSDP gathers the weights once.
    """

    w_in: Tensor  # [E, 2, W, H]: gate, then up. Without a gate, [E, 1, W, H].
    w_out: Tensor  # [E, H, W]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.moe = moe = config.moe
        experts, width, hidden = moe.num_experts, config.expert_width, config.hidden_size
        parts = 2 if moe.gated else 1
        self.declare("w_in", {"expert": experts, "part": parts, "width": width, "hidden": hidden})
        self.declare("w_out", {"expert": experts, "hidden": hidden, "width": width})
        self.dispatcher: Dispatcher = LocalDispatcher()
        self.backend: Backend = fused
        self.matmul = STANDARD_MATMUL

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.dispatcher, self.backend = runtime.make_experts_runner(len(self.w_in))

    def forward(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor, shared: SharedExperts | None
    ) -> Tensor:
        """Map tokens [T, H], with their global expert ids and routing weights [T, K], to [T, H]."""
        w_in, w_out = (self.matmul.weight(w, tokens.dtype) for w in (self.w_in, self.w_out))
        matrices = Matrices(w_in, w_out, self.moe.activation, self.matmul, needs_output(self))
        # Recompute reuses the first pass's split sizes, so rounding must not change its routing.
        expert_ids = once(lambda: expert_ids)
        dropless = self.moe.capacity_factor is None
        routing = Routing(expert_ids, weights, expert_ids.numel() if dropless else None)
        return self.dispatcher(tokens, routing, matrices, self.backend, shared)

    def last_summand(self) -> nn.Module | None:
        return self if runs_only(self, Experts.forward) else None
