"""Settings of the MoE layer: its router, its experts and its auxiliary losses."""

from dataclasses import dataclass, field
from typing import Any, Literal

from meshmoe.models.config.fields import (
    ActivationName,
    Auto,
    Count,
    Experts,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    Width,
    listed_divisors,
    refuse_unused,
)


@dataclass(frozen=True)
class RouterConfig:
    """How a token's experts are chosen and weighted. See [the MoE layer](moe.md#routers)."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    """The function that turns router logits into scores."""
    renormalize: bool | Auto = "auto"
    """Normalise the top-k scores to sum to 1. auto: unless `top_k` is 1, where that would leave the
    router no gradient."""
    scale: Positive = 1.0
    """Multiplies the routing weights."""
    num_groups: Count = 1
    """Groups of consecutive experts, for group-limited routing."""
    top_groups: Count = 1
    """Groups from which a token may choose."""
    group_score: Literal["top2", "max"] = "top2"
    """A group is ranked by the sum of its two best scores (DeepSeek-V3), or by its best (V2)."""
    jitter: Fraction = 0.0
    """In training, multiply the router's input by uniform noise between 1 - jitter and 1 +
    jitter."""
    bias: bool | Auto = "auto"
    """Add a bias to each expert's score when choosing the top k, for auxiliary-loss-free balancing
    (Wang et al., 2024). auto: if `bias_update_rate` is above 0."""
    bias_update_rate: NonNegative = 0.0
    """How far that bias moves, once a step, towards an even load."""
    logit_bias: bool = False
    """Add a trained bias to the router's logits (gpt-oss)."""
    expert_scale: bool = False
    """Multiply each routing weight by a trained scale of its expert (Gemma 4)."""
    sparsemixer: NonNegative | None = None
    """Weight each chosen expert by a softmax over the experts not yet chosen whose logits are
    within twice this relative margin of its own (SparseMixer; Liu et al., 2024). null: off."""
    force_balance: bool = False
    """For benchmarks only: assign tokens to experts round-robin, whatever their scores."""
    _target_: str | None = None
    """[A custom router](own-models.md), as `module.Class`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Arguments for its constructor. Any unknown key beside `_target_` goes here."""

    @property
    def has_bias(self) -> bool:
        """`bias`, with `auto` resolved."""
        return self.bias_update_rate > 0 if self.bias == "auto" else self.bias

    def __post_init__(self) -> None:
        key, groups = "model.moe.router", self.num_groups
        if self._target_ is None:
            refuse_unused(self, key, ["arguments"], f"without {key}._target_")
        if not self.has_bias:
            refuse_unused(self, key, ["bias_update_rate"], f"with {key}.bias=false")
        if groups > 1 and self.top_groups >= groups:
            raise ValueError(
                f"{key}.top_groups={self.top_groups} limits nothing with {key}.num_groups="
                f"{groups}. Choose from 1 to {groups - 1}, or set both to 1."
            )
        if groups == 1:
            refuse_unused(self, key, ["top_groups", "group_score"], f"with {key}.num_groups=1")
        if self.sparsemixer is not None:
            unused = "score", "renormalize"
            refuse_unused(self, key, unused, f"with {key}.sparsemixer, which sets the weights")
        if self.force_balance and (groups > 1 or self.has_bias):
            raise ValueError(
                f"{key}.force_balance=true makes the choice itself, so groups and a bias would "
                "do nothing. Use router=balanced."
            )


@dataclass(frozen=True)
class MoEConfig:
    """The feed-forward layers. See [the MoE layer](moe.md)."""

    num_experts: Experts = 24
    """Routed experts in each MoE layer. 0: a dense model."""
    top_k: Count = 2
    """Experts to which each token is routed."""
    ffn_hidden_size: Width | None = None
    """Width of one expert. null: the model's FFN width if it sets one, else half of
    `hidden_size`."""
    gated: bool = True
    """Use a GLU rather than a plain MLP, in both experts and dense layers."""
    activation: ActivationName = "silu"
    """The activation of both experts and dense layers. relu2 is the squared ReLU, and
    clamped_swiglu is gpt-oss's GLU."""
    expert_bias: bool = False
    """Give the routed experts' projections biases (gpt-oss)."""
    latent_size: Width | None = None
    """Project tokens down to this size for the routed experts, and back (LatentMoE, as in Nemotron
    3). null: experts work at `hidden_size`."""
    parallel_dense: bool = False
    """Run a dense MLP beside the experts of each MoE layer. It, the router and the experts each get
    a norm of their own, and both outputs are normalised before they are added (Gemma 4)."""
    num_shared_experts: Experts = 0
    """Experts that process every token. They are stored as one FFN of their summed width."""
    shared_ffn_hidden_size: Width | None = None
    """Width of one shared expert. null: that of a routed expert."""
    shared_expert_gate: bool = False
    """Multiply the shared experts' output by a learnt sigmoid gate (Qwen2-MoE)."""
    first_dense_layers: NonNegativeInt = 0
    """This many layers at the start are dense."""
    dense_every: Count | None = None
    """Every n-th layer is dense, counting from 1."""
    moe_every: Count = 1
    """Only every n-th layer is an MoE, counting from 1."""
    dense_layers: list[NonNegativeInt] = field(default_factory=list)
    """These layers are dense too, counting from 0."""
    capacity_factor: Positive | None = None
    """An expert takes at most this times the mean load of a micro-batch, and drops the other
    tokens. null: dropless."""
    balance_loss_weight: NonNegative | Auto = "auto"
    """Weight of each layer's auxiliary load-balancing loss. auto: 0.01, or 0 if the router's bias
    is updated."""
    z_loss_weight: NonNegative = 0.001
    """Weight of each layer's router z-loss (Zoph et al., 2022): the squared log-sum-exp of the
    logits."""
    lbl_process_group: Literal["sequence", "none", "expert_group", "global_group"] | Count = (
        "sequence"
    )
    """The tokens over which the load-balancing loss counts each expert's load. An integer k: those
    of each k consecutive ranks."""
    router: RouterConfig = field(default_factory=RouterConfig)

    @property
    def balance_weight(self) -> float:
        """`balance_loss_weight`, with `auto` resolved."""
        if self.balance_loss_weight != "auto":
            return self.balance_loss_weight
        return 0.0 if self.router.bias_update_rate else 0.01

    @property
    def renormalizes(self) -> bool:
        """`router.renormalize`, with `auto` resolved."""
        return self.top_k > 1 if self.router.renormalize == "auto" else self.router.renormalize

    @property
    def has_fused_routing(self) -> bool:
        """Whether the Triton router applies. It has no capacity, SparseMixer or custom router."""
        router = self.router
        return (self.capacity_factor, router._target_, router.sparsemixer) == (None, None, None)

    def layout_dependent_settings(self) -> list[str]:
        """Return the settings under which training depends on how the batch is split."""
        settings = []
        if self.num_experts and self.capacity_factor is not None:
            settings.append(f"model.moe.capacity_factor={self.capacity_factor}")
        if self.num_experts and self.lbl_process_group != "sequence":
            settings.append(f"model.moe.lbl_process_group={self.lbl_process_group}")
        return settings

    def __post_init__(self) -> None:
        experts, groups = self.num_experts, self.router.num_groups
        if not self.num_shared_experts:
            shared = "shared_expert_gate", "shared_ffn_hidden_size"
            refuse_unused(self, "model.moe", shared, "with model.moe.num_shared_experts=0")
        if self.activation == "clamped_swiglu" and not self.gated:
            raise ValueError("model.moe.activation=clamped_swiglu needs model.moe.gated=true.")
        if not experts:
            of_router = "_target_", "logit_bias", "expert_scale", "sparsemixer"
            of_experts = "expert_bias", "latent_size", "parallel_dense"
            refuse_unused(self.router, "model.moe.router", of_router, "with no experts")
            refuse_unused(self, "model.moe", of_experts, "with no experts")
            return
        if self.top_k > experts:
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than model.moe.num_experts={experts}. "
                f"Choose a top_k from 1 to {experts}."
            )
        if experts % groups:
            raise ValueError(
                f"model.moe.router.num_groups={groups} does not divide model.moe.num_experts="
                f"{experts}. Choose from {listed_divisors(experts)}."
            )
        reachable = experts // groups * self.router.top_groups
        if self.top_k > reachable:
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than the {reachable} experts in "
                f"model.moe.router.top_groups={self.router.top_groups} of {groups} groups. "
                f"Choose a top_k from 1 to {reachable}, or more groups."
            )
