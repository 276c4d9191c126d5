"""Exports as vLLM would compute them, emulated in transformers by dropping what vLLM ignores."""

import math
from pathlib import Path

import pytest
import torch
import transformers

from meshmoe import load_model
from meshmoe.models.families.deepseek_v3 import DeepseekV3
from tests.helpers import SMALL, small_config
from tests.trainer.pretrained.helpers import (
    MLA,
    NO_QK_NORM,
    assert_same_logits,
    config_of,
    exported,
    meshmoe,
    some_tokens,
    stored,
    trained,
)

DENSE, DEEPSEEK = "model.moe.num_experts=0", f"{MLA} router=sigmoid"
SCALING = "model.rope.scaling"
EXTENDED = f"{SCALING}.factor=4 model.max_position_embeddings=16"
YARN = f"{SCALING}.kind=yarn {EXTENDED}"
VLLM_NATIVE = "qwen3", "qwen3_moe", "mixtral", "deepseek_v3"


def deepseek_as_vllm_reads_it(config):
    config |= {"rope_interleave": True, "tie_word_embeddings": False, "attention_bias": False}
    if scaling := config["rope_scaling"]:
        weights = scaling.get("mscale", 1), scaling.get("mscale_all_dim", 0)
        rotated, all_dims = (1 + 0.1 * weight * math.log(scaling["factor"]) for weight in weights)
        config["rope_scaling"] = {
            "rope_type": "yarn",
            "factor": scaling["factor"],
            "original_max_position_embeddings": scaling["original_max_position_embeddings"],
            "attention_factor": rotated / all_dims,
            "mscale_all_dim": 0 if scaling.get("attention_factor") == 1 else weights[1],
        }


def vllm_logits(folder):
    config = config_of(folder)
    family = config["model_type"]
    if "num_experts_per_tok" in config:
        config["hidden_act"] = "silu"
    if family == "qwen3" and len(set(config.get("layer_types", []))) > 1:
        config |= {"use_sliding_window": False, "layer_types": None}
    if family == "deepseek_v3":
        deepseek_as_vllm_reads_it(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=transformers.AutoConfig.for_model(**config), dtype=torch.float32
    )
    for name, module in model.named_modules():
        if name.endswith("o_proj") and family in VLLM_NATIVE:
            module.bias = None
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = config["rms_norm_eps"]
    return model(some_tokens()).logits


def error_in_vllm(run, out):
    return (vllm_logits(out) - load_model(run).logits(some_tokens())).abs().max()


def train(overrides):
    """Take one large step, so that no bias is zero."""
    trained("run", *SMALL, "model.init_std=0.1 train.steps=1 optimizer.lr=0.03", overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("model.attention_bias=all", "attention_bias=all"),
        (f"{DENSE} model.attention_bias=all", "attention_bias=all"),
        (f"{DEEPSEEK} model.attention_bias=all", "attention_bias=all"),
        ("model.moe.activation=gelu", "activation=gelu"),
        (f"{NO_QK_NORM} model.moe.activation=relu", "activation=relu"),
        (f"{DENSE} model.sliding_window=4 model.sliding_layers=[0]", "sliding_layers=[0]"),
        (f"{DEEPSEEK} model.norm_eps=0.01", "norm_eps=0.01"),
        (f"{DEEPSEEK} {SCALING}.kind=llama3 {EXTENDED}", "kind=llama3"),
        (f"{DEEPSEEK} {YARN} {SCALING}.truncate=false model.rope.theta=3", "truncate=false"),
        (f"{DEEPSEEK} {YARN} {SCALING}.attention_factor=1.5", "attention_factor=1.5"),
        (f"{DEEPSEEK} {YARN} {SCALING}.mscale_all_dim=1", "mscale_all_dim=1"),
    ],
)
def test_what_vllm_would_compute_wrongly_is_refused_by_name(capsys, overrides, named):
    train(overrides)
    assert meshmoe("checkpoint export run out") == 1 and not Path("out").exists()
    refusal = capsys.readouterr().err.splitlines()
    assert len(refusal) == 3 and named in refusal[1] and "--transformers-only" in refusal[2]
    assert_same_logits("run", exported("run", "out", "--dtype fp32 --transformers-only"))
    assert error_in_vllm("run", "out") > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{DEEPSEEK} model.latent.interleaved=false model.head_dim=10 model.latent.rope_dim=6",
        f"{DEEPSEEK} model.latent.interleaved=false model.latent.q_rank=12",
        f"{DEEPSEEK} model.tie_embeddings=true",
    ],
)
def test_what_can_be_converted_is_right_in_both(monkeypatch, overrides):
    # Small enough that a tensor is copied in several chunks.
    monkeypatch.setattr("meshmoe.trainer.pretrained.export_tensors._CHUNK_ELEMENTS", 700)
    train(overrides)
    assert_same_logits("run", exported("run", "out", "--dtype fp32"))
    assert error_in_vllm("run", "out") < 1e-5
    assert ("lm_head.weight" in stored("out")) and not config_of("out")["tie_word_embeddings"]
    assert error_in_vllm("run", exported("run", "plain", "--dtype fp32 --transformers-only")) > 1e-3


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", f"{DENSE} {NO_QK_NORM} model.attention_bias=all model.moe.activation=gelu"),
        ("olmoe", "model.qk_norm=all_heads model.attention_bias=all"),
        ("deepseek_v3", f"{DEEPSEEK} {YARN} {SCALING}.mscale=1 {SCALING}.mscale_all_dim=0.7"),
    ],
)
def test_a_family_that_vllm_computes_right_takes_those_settings(family, overrides):
    train(overrides)
    assert config_of(exported("run", "out", "--dtype fp32"))["model_type"] == family
    assert error_in_vllm("run", "out") < 1e-5


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("", None),
        ("mscale=1", None),
        ("mscale=2", "mscale=2"),
        ("mscale=1 mscale_all_dim=1 attention_factor=1", "attention_factor=1"),
    ],
)
def test_deepseeks_yarn_is_refused_only_where_the_result_differs(keys, named):
    model = small_config(DEEPSEEK, YARN, *(f"{SCALING}.{key}" for key in keys.split())).model
    found = [line.split()[0] for line in DeepseekV3().vllm_errors(model)]
    assert found == ([f"{SCALING}.{named}"] if named else [])


def test_the_export_clips_the_context_to_vllms_yarn_table_and_notes_what_vllm_refuses(capsys):
    original = f"{SCALING}.original_max_position_embeddings=2"
    train(f"{DENSE} {YARN} {original} model.moe.activation=gelu")
    assert config_of(exported("run", "out", "--dtype fp32"))["max_position_embeddings"] == 8
    said = capsys.readouterr().out
    assert "context of 8" in said and "does not load this family with model.moe.activation" in said
    assert_same_logits("run", "out")
