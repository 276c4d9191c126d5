from dataclasses import dataclass, field
from typing import Any, Literal

from meshmoe.models.config.fields import (
    ActivationName,
    Auto,
    Count,
    Experts,
    Fraction,
    NonNegative,
    Positive,
    Whole,
    Width,
    refuse_idle,
    sizes_that_divide,
)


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
    bias: bool | Auto = "auto"
    """Each expert has a bias, which sways the choice. auto: if `bias_update_rate` is above 0."""
    bias_update_rate: NonNegative = 0.0
    """How far that bias moves, once a step, towards an even load."""
    force_balance: bool = False
    """For benchmarks only: deal tokens to the experts in turn, whatever their scores."""
    _target_: str | None = None
    """[Your own router](own-models.md), as `module.Class`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For its constructor. Any key beside `_target_` that is not one of ours goes here."""

    @property
    def has_bias(self) -> bool:
        return self.bias_update_rate > 0 if self.bias == "auto" else self.bias

    def __post_init__(self) -> None:
        key, groups = "model.moe.router", self.num_groups
        if self._target_ is None:
            refuse_idle(self, key, ["arguments"], f"without {key}._target_")
        if not self.has_bias:
            refuse_idle(self, key, ["bias_update_rate"], f"with {key}.bias=false")
        if groups > 1 and self.top_groups >= groups:
            raise ValueError(
                f"{key}.top_groups={self.top_groups} limits nothing with {key}.num_groups="
                f"{groups}. Choose from 1 to {groups - 1}, or set both to 1."
            )
        if groups == 1:
            refuse_idle(self, key, ["top_groups", "group_score"], f"with {key}.num_groups=1")
        if self.force_balance and (groups > 1 or self.has_bias):
            raise ValueError(
                f"{key}.force_balance=true makes the choice itself, so groups and a bias would "
                "do nothing. Use router=balanced."
            )


@dataclass(frozen=True)
class MoEConfig:
    """The feed-forward layers. See [the MoE layer](moe.md)."""

    num_experts: Experts = 24
    """Routed experts in each MoE layer. 0: a wholly dense model."""
    top_k: Count = 2
    """Experts that each token visits."""
    ffn_hidden_size: Width | None = None
    """Width of one expert. null: the model's width if it gives one, else half `hidden_size`."""
    gated: bool = True
    """Gated (GLU) or plain, for experts and dense layers alike."""
    activation: ActivationName = "silu"
    """For experts and dense layers alike."""
    num_shared_experts: Experts = 0
    """Experts that every token visits, held as one layer of their summed width."""
    shared_ffn_hidden_size: Width | None = None
    """Width of one shared expert. null: that of a routed one."""
    shared_expert_gate: bool = False
    """Multiply the shared experts' output by a learnt sigmoid gate (Qwen2-MoE)."""
    first_dense_layers: Whole = 0
    """This many layers at the start are dense."""
    dense_every: Count | None = None
    """Every n-th layer is dense, counting from 1."""
    moe_every: Count = 1
    """Only every n-th layer is an MoE, counting from 1."""
    dense_layers: list[Whole] = field(default_factory=list)
    """These layers are dense too, counting from 0."""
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

    @property
    def has_fused_routing(self) -> bool:
        """Whether the Triton kernel covers this router: it knows no capacity and no user's code."""
        return self.capacity_factor is None and self.router._target_ is None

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
        if not self.num_shared_experts:
            shared = "shared_expert_gate", "shared_ffn_hidden_size"
            refuse_idle(self, "model.moe", shared, "with model.moe.num_shared_experts=0")
        if not experts:
            refuse_idle(self.router, "model.moe.router", ["_target_"], "with no experts")
            return
        if self.top_k > experts:
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than model.moe.num_experts={experts}. "
                f"Choose a top_k from 1 to {experts}."
            )
        if experts % groups:
            raise ValueError(
                f"model.moe.router.num_groups={groups} does not divide model.moe.num_experts="
                f"{experts}. Choose from {sizes_that_divide(experts)}."
            )
        if self.top_k > (reach := experts // groups * self.router.top_groups):
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than the {reach} experts in "
                f"model.moe.router.top_groups={self.router.top_groups} of {groups} groups. "
                f"Choose a top_k from 1 to {reach}, or more groups."
            )
