"""Small random models that transformers builds, and helpers to train, export and compare them."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import httpx
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from meshmoe import load_model
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.run.commands import train
from meshmoe.trainer.run.preflight import prepare_job
from tests.helpers import CPU, compose, read_metrics, words

RUN = (
    "device=cpu precision=fp32 train.seq_length=16 train.global_batch_size=4 train.steps=3 "
    "train.log_every=1 eval.every=0 schedule=constant schedule.warmup_steps=0"
)
NO_ROUTER_LOSS = "model.moe.balance_loss_weight=0"
UNCHANGED = "train.steps=1 optimizer.lr=0"
TEXT_ONLY = "model.vision.num_layers=0"
NO_QK_NORM = "model.qk_norm=none"
MLA = f"{NO_QK_NORM} model.num_query_groups=null model.latent.kv_rank=8"

_SHAPE = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
_ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 4,
}
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
}
_QWEN3_5_MOE = {**_MOE, **_DELTA_NET, "shared_expert_intermediate_size": 20}
_GEMMA = {
    "head_dim": 8,
    "global_head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 5,
    "hidden_size_per_layer_input": 0,
}
_GEMMA_MOE = {
    **_GEMMA,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    "attention_k_eq_v": True,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "final_logit_softcapping": 1.5,
}
_NEMOTRON = {
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "head_dim": 12,
    "mamba_num_heads": 8,
    "mamba_head_dim": 6,
    "n_groups": 4,
    "ssm_state_size": 10,
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 20,
    "routed_scaling_factor": 2.5,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
# Config keys for a small model of each family, by model_type and an optional label. Together they
# use every setting that the families read.
CASES = {
    "llama": {
        "attention_bias": True,
        "tie_word_embeddings": True,
        "pad_token_id": 32,  # a space, of which the data has many
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 0.5,
            "high_freq_factor": 2.0,
            **_ROPE_SCALING,
        },
    },
    "qwen2": {**_WINDOW, "max_window_layers": 1, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", **_ROPE_SCALING}},
    "mixtral": {"num_local_experts": 4, "sliding_window": 7},
    "qwen2_moe": {**_MOE, **_WINDOW, "shared_expert_intermediate_size": 20, "mlp_only_layers": [0]},
    "qwen3_moe": {
        **_MOE,
        "head_dim": 12,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
    },
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 1},
    "deepseek_v3": {
        **_DEEPSEEK,
        "q_lora_rank": 20,
        "v_head_dim": 6,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
            **_ROPE_SCALING,
        },
    },
    "deepseek_v3 plain": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "v_head_dim": 16,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "rope_interleave": False,
        "attention_bias": True,
    },
    "qwen3_next": {**_QWEN3_5_MOE, "mlp_only_layers": [0], "attention_bias": True},
    "qwen3_5_moe_text": {**_QWEN3_5_MOE, "linear_conv_kernel_dim": 3},
    "qwen3_5_text": {**_DELTA_NET, "tie_word_embeddings": True},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 5,
        "rope_parameters": {"rope_type": "yarn", "truncate": False, **_ROPE_SCALING},
    },
    "glm4_moe": {
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "glm4_moe_lite": {**_DEEPSEEK, "q_lora_rank": 20, "v_head_dim": 16},
    "gemma4_text": _GEMMA_MOE,
    "gemma4_text dense": _GEMMA,
    "nemotron_h": _NEMOTRON,
    "nemotron_h latent": {
        **_NEMOTRON,
        "moe_latent_size": 12,
        "use_conv_bias": False,
        "time_step_limit": [0.6, 0.8],
    },
    "deepseek_v2": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "v_head_dim": 6,
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 4.0,
        "first_k_dense_replace": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "mscale": 0.7,
            "mscale_all_dim": 0.7,
            **_ROPE_SCALING,
        },
    },
    "granitemoe": {**_GRANITE, "num_local_experts": 4, "tie_word_embeddings": True},
    "granite": _GRANITE,
    "minimax_m2": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "rotary_dim": 8,
    },
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
    "ernie4_5": {"head_dim": 16},
    "phimoe": {
        "num_local_experts": 4,
        "router_jitter_noise": 0.3,
        "attention_bias": True,
        "lm_head_bias": True,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "original_max_position_embeddings": 48,
            "short_factor": [1.0, 1.1, 1.5, 2.0],
            "long_factor": [1.0, 2.0, 4.0, 8.0],
            "short_mscale": 1.2,
            "long_mscale": 1.2,
        },
    },
    "mistral": {"sliding_window": 7, "head_dim": 16},
}


# The same for text models that generate only inside their multimodal model.
WRAPPED_CASES = {
    "qwen3_vl_moe_text": {
        **_MOE,
        "num_hidden_layers": 3,
        "moe_intermediate_size": 12,
        "head_dim": 16,
        "mlp_only_layers": [0],
    },
}


def small_hf_config(case, **changes):
    keys = _SHAPE | (CASES | WRAPPED_CASES)[case] | changes
    return transformers.AutoConfig.for_model(case.split()[0], **keys)


def random_model(case, **changes):
    """Return a transformers model in which every tensor is random, norms and biases included."""
    config = small_hf_config(case, **changes)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def randomised(model):
    generator = torch.Generator()
    for name, tensor in model.state_dict().items():
        mean, std = float((tensor == 1).all()), 0.1
        if name.endswith("A_log"):  # so that a state outlasts a few tokens
            mean = -2.0
        elif name.endswith("gate_up_proj_bias"):  # so that some units reach gpt-oss's clamp
            std = 4.0
        elif name.endswith(("sinks", "conv1d.weight")):
            std = 0.5
        tensor.normal_(mean, std, generator=generator)
    return model.eval()


def save(case, folder="source", **changes):
    random_model(case, **changes).save_pretrained(folder)
    return Path(folder).absolute()


def load(folder, dtype=torch.float32, auto_class=transformers.AutoModelForCausalLM):
    """Load a folder in transformers, and require that no tensor is missing or unused."""
    model, report = auto_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def stored(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def store(folder, tensors):
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def edit_config(folder, **changes):
    Path(folder, "config.json").write_text(json.dumps(config_of(folder) | changes))


def some_tokens(length=24):
    return torch.randint(256, (2, length), generator=torch.Generator().manual_seed(0))


def assert_same_logits(ours, theirs):
    """Compare the folder `ours` in meshmoe with the folder `theirs` in transformers."""
    logits = load_model(ours).logits(some_tokens())
    torch.testing.assert_close(logits, load(theirs)(some_tokens()).logits, atol=1e-5, rtol=0)


def transformers_loss(model, job, step=1):
    loader = Loader(260, 4, 4, 0, 1, CPU)
    (batch,) = loader.training(open_corpus(job.config).train, 4 * (step - 1), job.config.seed)
    logits = model(batch.tokens).logits
    return F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten()), logits


def skip_if_hub_unreachable(name):
    """Probe the hub with none of our code, so that an error of ours fails instead of skipping."""
    try:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=30)
    except (httpx.HTTPError, OfflineModeIsEnabled) as error:
        pytest.skip(f"the hub does not serve {name} here: {error}")


def job_for(folder, *overrides):
    return prepare_job(compose(RUN, f"model=pretrained model.path={folder}", *overrides))


def trained(folder, *overrides):
    """Train into `folder`, and return the rows of its metrics."""
    train(compose(RUN, f"run_dir={folder}", *overrides))
    return read_metrics(folder)


def meshmoe(*arguments):
    return main(words(*map(str, arguments)))


def exported(run, out="out", *flags):
    assert meshmoe("checkpoint export", run, out, *flags) == 0
    return Path(out)
