"""The sparse MoE layer (Shazeer et al., 2017), with optional shared experts (Dai et al., 2024)."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.adapted_experts import ExpertAdapters
from meshmoe.models.kernels.matmul import STANDARD_MATMUL, Matmul
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import Module, ParallelStyle, last_summand, runs_only
from meshmoe.models.layers.norms import hidden_norm
from meshmoe.models.moe.backends import Backend, Matrices, Routing, fused
from meshmoe.models.moe.dispatcher import Dispatcher, LocalDispatcher, SharedExperts
from meshmoe.models.moe.router import make_router
from meshmoe.models.recomputation import needs_output, once

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime


class MoE(Module):
    """Routes each token to its top-k experts, and sums their outputs. [B, S, H] -> [B, S, H]"""

    parallel_style = ParallelStyle(tensor="moe")
    b_out: Tensor | None  # [E, H], the bias of the experts' down-projection

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        moe, hidden, latent = config.moe, config.hidden_size, config.moe.latent_size
        self.router = make_router(config, layer)
        self.to_latent = Linear(latent=latent, hidden=hidden) if latent else None
        self.experts = Experts(config)
        self.from_latent = Linear(hidden=hidden, latent=latent) if latent else None
        self.register_parameter("b_out", None)
        if moe.expert_bias:
            self.declare("b_out", {"choice": moe.num_experts, "hidden": latent or hidden}, 0.0)
        self.shared = None
        if moe.num_shared_experts:
            width = config.shared_width
            self.shared = FeedForward(config, width, output_gate=moe.shared_expert_gate)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        return self.route_and_compute(x, x, context)

    def route_and_compute(self, router_input: Tensor, x: Tensor, context: PassContext) -> Tensor:
        """Choose experts by `router_input`, and run them on `x`. Both are [B, S, H]."""
        with record_function("router"):
            routing = self.router(router_input, context)
        tokens, expert_ids, weights = (tensor.flatten(0, 1) for tensor in (x, *routing))
        with record_function("experts"):
            if self.to_latent is None or self.from_latent is None:
                return self._run_experts(tokens, expert_ids, weights, self.shared).view(x.shape)
            latent = self._run_experts(self.to_latent(tokens), expert_ids, weights, None)
            out = self.from_latent(latent)
            return (out if self.shared is None else out + self.shared(tokens)).view(x.shape)

    def _run_experts(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor, shared: SharedExperts | None
    ) -> Tensor:
        if self.b_out is None:
            return self.experts(tokens, expert_ids, weights, shared)
        # The weighted sum of the output biases needs no expert, so no dispatcher or backend has to
        # know of it. A dropped choice, -1, lands in an extra first column.
        by_expert = weights.new_zeros(len(weights), len(self.b_out) + 1)
        by_expert = by_expert.scatter(1, expert_ids + 1, weights)[:, 1:]
        biases = torch.mm(by_expert.to(tokens.dtype), self.b_out.to(tokens.dtype))
        return self.experts(tokens, expert_ids, weights, shared) + biases

    def last_summand(self) -> nn.Module | None:
        is_summed = runs_only(self, MoE.forward) and self.from_latent is None
        return last_summand(self.experts) if is_summed else None


class NormedMoE(MoE):
    """Gemma 4's experts, which take the hidden states before any norm, and have three norms."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.router_norm = hidden_norm(config)
        self.input_norm = hidden_norm(config)
        self.output_norm = hidden_norm(config)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        router_input = self.router_norm(x) * x.shape[-1] ** -0.5
        return self.output_norm(self.route_and_compute(router_input, self.input_norm(x), context))


class Experts(Module):
    """The routed experts' stacked weights. Under expert parallelism it holds the local ones.

    Dispatch, compute and combine all run inside one `forward`, so FSDP gathers the weights once.
    """

    w_in: Tensor  # [E, 2, W, H]: gate, then up. Without a gate, [E, 1, W, H].
    w_out: Tensor  # [E, H, W]
    b_in: Tensor | None  # [E, 1 or 2, W]
    # Only with LoRA: see `meshmoe.models.adapters`.
    lora_in_a: Tensor
    lora_in_b: Tensor
    lora_out_a: Tensor
    lora_out_b: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.moe = moe = config.moe
        experts, width = moe.num_experts, config.expert_width
        parts, hidden = 2 if moe.gated else 1, moe.latent_size or config.hidden_size
        self.declare("w_in", {"expert": experts, "part": parts, "width": width, "hidden": hidden})
        self.declare("w_out", {"expert": experts, "hidden": hidden, "width": width})
        self.register_parameter("b_in", None)
        if moe.expert_bias:
            self.declare("b_in", {"expert": experts, "part": parts, "width": width}, constant=0.0)
        self.dispatcher: Dispatcher = LocalDispatcher()
        self.backend: Backend = fused
        self.matmul = STANDARD_MATMUL
        self.out_matmul: Matmul | None = None  # if that of w_out differs from that of w_in
        self.lora_scale: float | None = None

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.dispatcher, self.backend = runtime.make_experts_runner(len(self.w_in))

    def forward(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor, shared: SharedExperts | None
    ) -> Tensor:
        """Map tokens [T, H], with their global expert ids and routing weights [T, K], to [T, H]."""
        w_in, w_out = (self.matmul.weight(w, tokens.dtype) for w in (self.w_in, self.w_out))
        b_in = None if self.b_in is None else self.b_in.to(tokens.dtype)
        matrices = Matrices(w_in, w_out, self.moe.activation, self.matmul, needs_output(self), b_in)
        matrices = matrices._replace(out_matmul=self.out_matmul, adapters=self._adapters(tokens))
        # Recompute reuses the first pass's split sizes, so rounding must not change its routing.
        expert_ids = once(lambda: expert_ids)
        dropless = self.moe.capacity_factor is None
        routing = Routing(expert_ids, weights, expert_ids.numel() if dropless else None)
        return self.dispatcher(tokens, routing, matrices, self.backend, shared)

    def _adapters(self, tokens: Tensor) -> ExpertAdapters | None:
        if self.lora_scale is None:
            return None
        weights = self.lora_in_a, self.lora_in_b.flatten(1, 2), self.lora_out_a, self.lora_out_b
        in_a, in_b, out_a, out_b = (weight.to(tokens.dtype) for weight in weights)
        return ExpertAdapters(in_a, in_b, out_a, out_b, self.lora_scale)

    def last_summand(self) -> nn.Module | None:
        return self if runs_only(self, Experts.forward) else None
