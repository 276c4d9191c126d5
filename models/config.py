"""The model's settings, as plain data. The string under a field is its entry in the manual."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from annotated_types import Ge, Gt, Lt

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Auto = Literal["auto"]
ActivationName = Literal["silu", "gelu", "relu"]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _sizes_that_divide(number: int) -> str:
    return ", ".join(map(str, divisors(number)))


class Span(NamedTuple):
    """A part of the decoder."""

    layers: range
    first: bool  # it starts with the embedding
    last: bool  # it ends with the head


@dataclass(frozen=True)
class RopeConfig:
    """Rotary positions."""

    theta: Positive = 10000.0
    """Base of the rotary frequencies."""


@dataclass(frozen=True)
class RouterConfig:
    """How a token's experts are chosen and weighted. See [the MoE layer](moe.md#routers)."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the logits into scores."""
    renormalize: bool | Auto = "auto"
    """Make the chosen scores sum to 1. auto: unless `top_k` is 1, where that leaves no gradient."""
    scale: Positive = 1.0
    """Multiplies the routing weights."""
    num_groups: Count = 1
    """Runs of consecutive experts, for group-limited routing."""
    top_groups: Count = 1
    """Groups from which a token may choose."""
    group_score: Literal["top2", "max"] = "top2"
    """A group is ranked by the sum of its best two scores (DeepSeek-V3), or by its best (V2)."""
    jitter: Fraction = 0.0
    """In training, multiply the router's input by uniform noise within this of 1."""
    bias_update_rate: NonNegative = 0.0
    """How far each expert's choice bias moves, once a step, towards an even load. 0: no bias."""
    force_balance: bool = False
    """For benchmarks only: deal tokens to the experts in turn, whatever their scores."""

    def __post_init__(self) -> None:
        key, groups = "model.moe.router", self.num_groups
        if groups > 1 and self.top_groups >= groups:
            raise ValueError(
                f"{key}.top_groups={self.top_groups} limits nothing with {key}.num_groups="
                f"{groups}. Choose from 1 to {groups - 1}, or set both to 1."
            )
        if groups == 1 and (self.top_groups > 1 or self.group_score != "top2"):
            raise ValueError(f"{key}.top_groups and group_score need {key}.num_groups above 1.")
        if self.force_balance and (groups > 1 or self.bias_update_rate):
            raise ValueError(
                f"{key}.force_balance=true makes the choice itself, so groups and a bias would "
                "do nothing. Use router=balanced."
            )


@dataclass(frozen=True)
class MoEConfig:
    """The feed-forward layers. See [the MoE layer](moe.md)."""

    num_experts: Whole = 24
    """Routed experts in each MoE layer. 0: a wholly dense model."""
    top_k: Count = 2
    """Experts that each token visits."""
    ffn_hidden_size: Count | None = None
    """Width of one expert. null: the model's width if it gives one, else half `hidden_size`."""
    gated: bool = True
    """Gated (GLU) or plain, for experts and dense layers alike."""
    activation: ActivationName = "silu"
    """For experts and dense layers alike."""
    num_shared_experts: Whole = 0
    """Experts that every token visits, held as one layer of their summed width."""
    shared_expert_gate: bool = False
    """Multiply the shared experts' output by a learnt sigmoid gate (Qwen2-MoE)."""
    first_dense_layers: Whole = 0
    """This many layers at the start are dense."""
    dense_every: Count | None = None
    """Every n-th layer is dense, counting from 1."""
    moe_every: Count = 1
    """Only every n-th layer is an MoE, counting from 1."""
    capacity_factor: Positive | None = None
    """An expert takes at most this times its even share of a micro-batch. null: dropless."""
    balance_loss_weight: NonNegative | Auto = "auto"
    """Weight of each layer's load-balancing loss. auto: 0.01, or 0 with a router bias."""
    z_loss_weight: NonNegative = 0.001
    """Weight of each layer's z-loss: the squared log-sum-exp of the router's logits."""
    lbl_process_group: Literal["sequence", "none", "expert_group", "global_group"] | Count = (
        "sequence"
    )
    """Over what the load-balancing loss pools its counts. k: each k consecutive ranks."""
    router: RouterConfig = field(default_factory=RouterConfig)

    @property
    def balance_weight(self) -> float:
        if self.balance_loss_weight != "auto":
            return self.balance_loss_weight
        return 0.0 if self.router.bias_update_rate else 0.01

    @property
    def renormalizes(self) -> bool:
        return self.top_k > 1 if self.router.renormalize == "auto" else self.router.renormalize

    def layout_dependent_settings(self) -> list[str]:
        """Those under which what is learnt depends on how the batch is cut."""
        settings = []
        if self.num_experts and self.capacity_factor is not None:
            settings.append(f"model.moe.capacity_factor={self.capacity_factor}")
        if self.num_experts and self.lbl_process_group != "sequence":
            settings.append(f"model.moe.lbl_process_group={self.lbl_process_group}")
        return settings

    def __post_init__(self) -> None:
        experts, groups = self.num_experts, self.router.num_groups
        if self.shared_expert_gate and not self.num_shared_experts:
            raise ValueError("model.moe.shared_expert_gate needs model.moe.num_shared_experts.")
        if not experts:
            return
        if self.top_k > experts:
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than model.moe.num_experts={experts}. "
                f"Choose a top_k from 1 to {experts}."
            )
        if experts % groups:
            raise ValueError(
                f"model.moe.router.num_groups={groups} does not divide model.moe.num_experts="
                f"{experts}. Choose from {_sizes_that_divide(experts)}."
            )
        if self.top_k > (reach := experts // groups * self.router.top_groups):
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than the {reach} experts in "
                f"model.moe.router.top_groups={self.router.top_groups} of {groups} groups. "
                f"Choose a top_k from 1 to {reach}, or more groups."
            )


@dataclass(frozen=True)
class ModelConfig:
    """The decoder."""

    hidden_size: Count = 128
    """Width of the residual stream."""
    num_layers: Count = 2
    """Decoder layers."""
    num_attention_heads: Count = 4
    """Query heads."""
    num_query_groups: Count | None = 2
    """Key-value heads. null: one for each query head."""
    head_dim: Count | None = None
    """Size of a head. null: `hidden_size / num_attention_heads`."""
    ffn_hidden_size: Count | None = None
    """Width of dense layers, and of experts that give none. null: see `expansion_ratio`."""
    expansion_ratio: Positive | None = None
    """The same, over `hidden_size`. With neither, a dense layer is as wide as a token's experts."""
    vocab_size: Count | None = None
    """Rows of the embedding. null: the data's vocabulary."""
    make_vocab_size_divisible_by: Count = 64
    """A tensor rank's rows are padded to a multiple of this. It changes nothing that is learnt."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    init_std: Positive = 0.02
    """Standard deviation of every matrix at the start."""
    norm_eps: Positive = 1e-6
    """Epsilon of every RMSNorm."""
    rope: RopeConfig = field(default_factory=RopeConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def _given_width(self) -> int | None:
        if self.expansion_ratio is None:
            return self.ffn_hidden_size
        return max(1, round(self.expansion_ratio * self.hidden_size))

    @property
    def expert_width(self) -> int:
        return self.moe.ffn_hidden_size or self._given_width or max(1, self.hidden_size // 2)

    @property
    def dense_width(self) -> int:
        visited = self.moe.top_k + self.moe.num_shared_experts
        return self._given_width or visited * self.expert_width

    @property
    def moe_layers(self) -> list[int]:
        moe = self.moe
        return [
            layer
            for layer in range(moe.first_dense_layers, self.num_layers if moe.num_experts else 0)
            if (layer + 1) % moe.moe_every == 0
            and not (moe.dense_every and (layer + 1) % moe.dense_every == 0)
        ]

    def __post_init__(self) -> None:
        self._check_heads()
        self._check_feed_forward()

    def _check_heads(self) -> None:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"model.num_attention_heads={heads} does not divide model.hidden_size="
                f"{self.hidden_size}. Change one of them, or set model.head_dim."
            )
        if heads % self.key_value_heads:
            raise ValueError(
                f"model.num_query_groups={self.num_query_groups} does not divide "
                f"model.num_attention_heads={heads}. Choose from {_sizes_that_divide(heads)}."
            )
        if self.head_size % 2:
            raise ValueError(
                f"Rotary positions need an even head size, and it is {self.head_size}. "
                "Set model.head_dim to an even number."
            )

    def _check_feed_forward(self) -> None:
        moe, layers = self.moe, self.num_layers
        if self.ffn_hidden_size and self.expansion_ratio:
            raise ValueError(
                "model.ffn_hidden_size and model.expansion_ratio both give the width. "
                "Set one of them to null."
            )
        if moe.num_experts and not self.moe_layers:
            raise ValueError(
                f"model.moe.first_dense_layers, dense_every and moe_every leave no MoE among "
                f"model.num_layers={layers}. For a dense model, set model.moe.num_experts=0."
            )
        if (moe.dense_every or 0) > layers:
            raise ValueError(
                f"model.moe.dense_every={moe.dense_every} makes none of model.num_layers={layers} "
                f"dense. Choose from 2 to {layers}, or null."
            )
        if self._given_width and moe.ffn_hidden_size and len(self.moe_layers) == layers:
            key = "ffn_hidden_size" if self.ffn_hidden_size else "expansion_ratio"
            raise ValueError(
                f"model.{key} has no effect: no layer is dense, and the experts have a width of "
                "their own. Add model.moe.ffn_hidden_size=null to make it theirs."
            )
