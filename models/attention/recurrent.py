"""The recurrent token mixers: Gated DeltaNet (Yang et al., 2024) and Mamba-2 (Dao and Gu, 2024).

Both are linear attention, so they share one class and its names. Mamba's C, B, x and z are q, k, v
and the gate, and its groups are the key heads:

    project -> short convolution -> recurrence -> gated norm -> project back

Only the convolution and the recurrence mix tokens, and they treat each key head on its own. So
tensor parallelism shards the heads, and Ulysses trades positions for heads around those two steps.
Ring attention is refused: a recurrence cannot follow its zigzag order.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.attention.mixer import RecurrentState, TokenMixer
from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.config.recurrent import RecurrentShape
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.chunked_scan import chunked
from meshmoe.models.kernels.linear_attention import linear_attention, recurrent
from meshmoe.models.kernels.norms import rms_norm, rms_norm_without_weight
from meshmoe.models.kernels.short_conv import short_conv
from meshmoe.models.layers.linear import Linear, project_together
from meshmoe.models.layers.module import CompileRegion, Module, ParallelStyle, call

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime, UlyssesGroup

_L2_EPS = 1e-6
# Mamba-2's initial ranges, which Gated DeltaNet takes over: of the decay rate, and of the step.
_RATES, _STEPS = (1.0, 16.0), (1e-3, 1e-1)


def _initial_log_rate(uniform: Tensor) -> Tensor:
    return (_RATES[0] + uniform * (_RATES[1] - _RATES[0])).log()


def _initial_step_bias(uniform: Tensor) -> Tensor:
    """Return the bias whose softplus is log-uniform over `_STEPS`."""
    return (_STEPS[0] * (_STEPS[1] / _STEPS[0]) ** uniform).expm1().log()


class ShortConv(Module):
    """The weights of a depthwise causal convolution over the channels of some heads."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, channels: int, taps: int, *, bias: bool) -> None:
        super().__init__()
        sizes = {"heads": channels, "channel": 1, "tap": taps}
        self.declare("weight", sizes, draw=lambda uniform: (2 * uniform - 1) / math.sqrt(taps))
        self.register_parameter("bias", None)
        if bias:
            self.declare("bias", {"heads": channels}, constant=0.0)


class GatedNorm(Module):
    """An RMSNorm over each `group` of elements, with a SiLU gate before or after it."""

    weight: Tensor

    def __init__(self, eps: float, group: int, *, gate_first: bool, **size: int) -> None:
        """The weight either has the size of a group, or covers all of them."""
        super().__init__()
        self.eps, self.group, self.gate_first = eps, group, gate_first
        self.declare("weight", size, constant=1.0)
        self.kernels = KernelsConfig()

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        gate, weight, groups = F.silu(gate), self.weight.to(x.dtype), (-1, self.group)
        if not self.gate_first:
            normed = rms_norm(x.unflatten(-1, groups), weight, self.eps, self.kernels.norm)
            return normed.flatten(-2) * gate
        gated = (x * gate).unflatten(-1, groups)
        return rms_norm_without_weight(gated, self.eps, self.kernels.norm).flatten(-2) * weight


class _Operands(NamedTuple):
    """The arguments of `linear_attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor | None


class RecurrentMixer(TokenMixer):
    """What the two mixers share. A subclass says how its inputs enter the recurrence."""

    parallel_style = ParallelStyle(tensor="mixer", context="heads", compile=CompileRegion())
    A_log: Tensor  # the logarithm of each head's decay rate
    dt_bias: Tensor
    D: Tensor | None  # the weight of each head's skip connection
    norm: GatedNorm

    def __init__(
        self, config: ModelConfig, layer: int, shape: RecurrentShape, *, conv_bias: bool
    ) -> None:
        super().__init__()
        self.layer, self.shape, hidden = layer, shape, config.hidden_size
        keys, values = shape.key_heads * shape.key_size, shape.value_heads * shape.value_size
        self.q_proj = Linear(heads=keys, hidden=hidden)
        self.k_proj = Linear(heads=keys, hidden=hidden)
        self.v_proj = Linear(heads=values, hidden=hidden)
        self.gate_proj = Linear(heads=values, hidden=hidden)
        self.dt_proj = Linear(heads=shape.value_heads, hidden=hidden)
        self.beta_proj: Linear | None = None
        self.q_conv, self.k_conv, self.v_conv = (
            ShortConv(size, shape.conv_kernel, bias=conv_bias) for size in (keys, keys, values)
        )
        self.declare("A_log", {"heads": shape.value_heads}, draw=_initial_log_rate, decays=False)
        self.declare("dt_bias", {"heads": shape.value_heads}, draw=_initial_step_bias, decays=False)
        self.register_parameter("D", None)
        self.o_proj = Linear(hidden=hidden, heads=values)
        self.kernels = KernelsConfig()
        self.ulysses: UlyssesGroup | None = None
        self.run_eagerly: Callable[..., Tensor] = call

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.ulysses = runtime.ulysses
        self.run_eagerly = torch.compiler.disable(call)  # a graph would unroll the chunks

    def operands(
        self, q: Tensor, k: Tensor, v: Tensor, step: Tensor, rate: Tensor, beta: Tensor | None
    ) -> _Operands:
        """Prepare the convolved heads [B, S, heads, D] and the gates [B, S, heads]."""
        raise NotImplementedError

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        qkv = project_together(x, self.q_proj, self.k_proj, self.v_proj)
        gates = [self.dt_proj(x), *([] if self.beta_proj is None else [self.beta_proj(x)])]
        out = self.run_eagerly(self._mix, qkv, gates, context)
        return self.o_proj(self.norm(out, self.gate_proj(x)))

    def _mix(self, qkv: Tensor, gates: list[Tensor], context: PassContext) -> Tensor:
        """Run the convolution and the recurrence: -> [B, S, local heads x Dv]."""
        convs, group, shape = (self.q_conv, self.k_conv, self.v_conv), self.ulysses, self.shape
        sizes = [len(conv.weight) for conv in convs]
        if group is not None:
            received = group.positions_to_heads([*qkv.split(sizes, -1), *gates])
            qkv, gates = torch.cat(received[:3], -1), received[3:]
            sizes = [size // group.size for size in sizes]

        weight = torch.cat([self._local(conv.weight) for conv in convs])
        biases = [self._local(conv.bias) for conv in convs if conv.bias is not None]
        bias = torch.cat(biases) if biases else None
        cache, documents = context.kv_cache, context.documents
        past = None if cache is None else cache.states.get(self.layer)
        seen = qkv if past is None else torch.cat([past.conv_inputs, qkv], 1)
        convolved = short_conv(seen, weight, bias, documents.positions if documents else None)
        q, k, v = (convolved if past is None else convolved[:, -1:]).split(sizes, -1)
        q, k = (x.unflatten(-1, (-1, shape.key_size)) for x in (q, k))
        v = v.unflatten(-1, (-1, shape.value_size))

        step = F.softplus(gates[0].float() + self._local(self.dt_bias).float())
        rate = self._local(self.A_log).float().exp()
        operands = self.operands(q, k, v, step, rate, gates[1] if gates[1:] else None)
        if cache is None:
            out = linear_attention(*operands, documents, self.kernels.linear_attention)
        else:
            out, state = chunked(*operands) if past is None else recurrent(*operands, past.state)
            cache.states[self.layer] = RecurrentState(seen[:, -shape.conv_kernel :].clone(), state)
        if self.D is not None:
            out = torch.addcmul(out, v, self._local(self.D).to(v.dtype)[:, None])
        return out.flatten(2) if group is None else group.heads_to_positions(out.flatten(2))

    def _local(self, by_head: Tensor) -> Tensor:
        """Return the rows of a parameter for the heads that Ulysses gives this rank."""
        group = self.ulysses
        return by_head if group is None else by_head.chunk(group.size)[group.rank]


class GatedDeltaNet(RecurrentMixer):
    """The gated delta rule on unit-length queries and keys, as in Qwen3-Next."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        shape = config.delta_net.shape
        super().__init__(config, layer, shape, conv_bias=False)
        self.beta_proj = Linear(heads=shape.value_heads, hidden=config.hidden_size)
        size = shape.value_size
        self.norm = GatedNorm(config.norm_eps, size, gate_first=False, head_dim=size)

    def operands(
        self, q: Tensor, k: Tensor, v: Tensor, step: Tensor, rate: Tensor, beta: Tensor | None
    ) -> _Operands:
        assert beta is not None
        # x / |x| is an RMSNorm times size^-0.5. The queries are scaled by that once more.
        size = self.shape.key_size
        q, k = (
            rms_norm(x, rate.new_full((size,), scale), _L2_EPS / size, self.kernels.norm)
            for x, scale in ((q, 1 / size), (k, size**-0.5))
        )
        return _Operands(q, k, v, -rate * step, beta.float().sigmoid())


class Mamba2(RecurrentMixer):
    """The selective state-space layer, in which a step size scales both the decay and the input."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        mamba, shape = config.mamba, config.mamba.shape
        super().__init__(config, layer, shape, conv_bias=mamba.conv_bias)
        self.step_limits = mamba.dt_min, mamba.dt_max
        self.o_proj.adaptable = False  # PEFT refuses it, as Mamba's fused kernel reads its weight
        self.declare("D", {"heads": shape.value_heads}, constant=1.0, decays=False)
        width = shape.value_heads * shape.value_size
        group = width // shape.key_heads
        self.norm = GatedNorm(config.norm_eps, group, gate_first=True, heads=width)

    def operands(
        self, q: Tensor, k: Tensor, v: Tensor, step: Tensor, rate: Tensor, beta: Tensor | None
    ) -> _Operands:
        step = step.clamp(*self.step_limits)
        return _Operands(q, k, (v * step[..., None]).to(v.dtype), -rate * step, None)
