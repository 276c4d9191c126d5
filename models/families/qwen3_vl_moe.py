"""Qwen3-VL-MoE (Bai et al., 2025): Qwen3-MoE, with a vision encoder, mRoPE and DeepStack.

Its hub checkpoints stack the experts and transpose them, to `gate_up_proj` [E, H, 2W] and
`down_proj` [E, W, H], which is what vLLM and transformers 4 read. transformers 5 saves them without
the transpose. It tells the two forms by their shape, and so never transposes a square matrix.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import qwen2_moe
from meshmoe.models.families.base import Conversion
from meshmoe.models.families.common_keys import Keys, read_attention_bias
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.qwen3_moe import Qwen3Moe
from meshmoe.models.families.tensor_names import HFTensor, Shape, TensorNames
from meshmoe.models.families.vision import QwenEncoder
from meshmoe.models.families.wrapper import Wrapper

_ENCODER = QwenEncoder(
    image_token_id=151655, mrope_section=(24, 20, 20), deepstack_layers=(8, 16, 24)
)
_WIDTH_STEP = 8  # a GEMM's alignment in bf16


class Qwen3VLMoe(Qwen3Moe):
    model_type = "qwen3_vl_moe_text"
    architecture = "Qwen3VLMoeForConditionalGeneration"
    wrapper = Wrapper("qwen3_vl_moe", architecture, _ENCODER)
    has_text_class = False
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "decoder_sparse_step": 1,
        "router_aux_loss_coef": 0.001,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    }
    names = TensorNames(expert_matrices=())
    transposes_experts = stacks_adapters = vllm_stacks_adapters = True

    def text_config(self, config: Mapping[str, Any]) -> Keys:
        if not self.is_wrapped(config):
            return dict(config)
        # Only the wrapper has a head. Its text model's key is true by default, and has no effect.
        tied = bool(config.get("tie_word_embeddings"))
        return super().text_config(config) | {"tie_word_embeddings": tied}

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept("use_qk_norm")  # its layers have no window, so the keys for one are refused
        return {"qk_norm": "head", "attention_bias": read_attention_bias(hf)}

    def write_attention(self, model: ModelConfig) -> Keys:
        return {"head_dim": model.head_size, "attention_bias": model.attention_bias != "none"}

    def read_moe(self, hf: HFConfig) -> Keys:
        hf.require("norm_topk_prob", True)  # transformers always renormalises
        return qwen2_moe.read_routed_experts(hf) | {"router.renormalize": True}

    def write_moe(self, model: ModelConfig) -> Keys:
        return qwen2_moe.write_routed_experts(model) | {"norm_topk_prob": True}

    def fused_tensor(
        self, name: str, shape: Shape, model: ModelConfig, layer: int
    ) -> list[HFTensor] | None:
        """Locate the experts in stacks of `model`'s width, which a conversion may have raised."""
        if not name.startswith("moe.experts."):
            return None
        experts, width, hidden = shape[0], model.expert_width, model.hidden_size
        if name.endswith("w_out"):
            down = HFTensor("mlp.experts.down_proj", (experts, hidden, width), rows=range(hidden))
            return [down._replace(our_index=(n,), their_index=(n,)) for n in range(experts)]
        up = HFTensor("mlp.experts.gate_up_proj", (experts, 2 * width, hidden))
        return [
            up._replace(our_index=(n, part), their_index=(n,), rows=range(first, first + shape[2]))
            for n in range(experts)
            for part, first in enumerate((0, width))
        ]

    def convert_for_vllm(self, model: ModelConfig) -> Conversion:
        """Widen the experts with zeros until neither matrix is square."""
        width = model.expert_width
        while model.moe_layers and model.hidden_size in (width, 2 * width):
            width += _WIDTH_STEP
        if width == model.expert_width:
            return Conversion(model, {})
        dense = model.dense_width if model.mlp_layers else None
        moe = replace(model.moe, ffn_hidden_size=width)
        return Conversion(replace(model, moe=moe, ffn_hidden_size=dense, expansion_ratio=None), {})
