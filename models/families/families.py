"""What tells the families apart, besides their configs' keys."""

from dataclasses import dataclass
from typing import Any

_COMMON = {
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_MOE = {**_QWEN, "decoder_sparse_step": 1, "router_aux_loss_coef": 0.001}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    own_defaults: dict[str, Any]  # what transformers takes for a key that config.json leaves out
    qk_norm: str = "none"
    experts_key: str | None = None  # as its hub checkpoints have it. None: it is dense
    moe_module: str = "mlp"
    expert_matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared_module: str | None = None

    @property
    def defaults(self) -> dict[str, Any]:
        return _COMMON | self.own_defaults


LLAMA = Family("llama", "LlamaForCausalLM", {"max_position_embeddings": 2048})
QWEN2 = Family("qwen2", "Qwen2ForCausalLM", {**_QWEN, "num_key_value_heads": 32})
QWEN3 = Family(
    "qwen3", "Qwen3ForCausalLM", {**_QWEN, "num_key_value_heads": 32, "head_dim": 128}, "head"
)
MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "router_aux_loss_coef": 0.001,
    },
    experts_key="num_local_experts",
    moe_module="block_sparse_moe",
    expert_matrices=("w1", "w3", "w2"),
)
QWEN2_MOE = Family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    {**_QWEN_MOE, "num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True},
    experts_key="num_experts",
    shared_module="shared_expert",
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {**_QWEN_MOE, "num_key_value_heads": 4, "num_experts_per_tok": 8},
    "head",
    experts_key="num_experts",
)
OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "pad_token_id": 1,
        "rms_norm_eps": 1e-5,
        "router_aux_loss_coef": 0.01,
    },
    "all_heads",
    experts_key="num_experts",
)
DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "rope_interleave": True,
    },
    experts_key="n_routed_experts",
    shared_module="shared_experts",
)

# In the order in which an export tries them.
FAMILIES = {
    family.model_type: family
    for family in (LLAMA, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE, QWEN2_MOE, OLMOE, DEEPSEEK_V3)
}
# A `model_type` whose own code is that of another family.
ALIASES = {"kimi_k2": DEEPSEEK_V3.model_type}
