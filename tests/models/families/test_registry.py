"""What must hold for every family's config translation. A new family is covered once registered.

tests/trainer/pretrained compares the weights, logits and gradients with transformers.
"""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest
import torch
import transformers

from meshmoe.models import families
from meshmoe.models.build import meta_model
from meshmoe.models.families.base import Family
from meshmoe.models.families.hf_config import UnsupportedConfig
from meshmoe.models.families.registry import FAMILIES, choose_family, family_of, read_config
from meshmoe.trainer.config.schema import flatten
from meshmoe.trainer.pretrained.settings import pretrained_config
from tests.helpers import compose
from tests.trainer.pretrained.helpers import CASES, WRAPPED_CASES, small_hf_config

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)


def config_json(family):
    return small_hf_config(family.model_type).to_diff_dict()


def test_every_family_is_registered_once_and_has_a_test_case():
    modules = (
        importlib.import_module(f"{families.__name__}.{module.name}")
        for module in pkgutil.iter_modules(families.__path__)
    )
    defined = {
        value.model_type
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Family) and hasattr(value, "model_type")
    }
    registered = [name for family in FAMILIES for name in (family.model_type, *family.aliases)]
    assert len(registered) == len(set(registered))
    assert defined == {family.model_type for family in FAMILIES}
    assert defined <= CASES.keys() | WRAPPED_CASES.keys()


@each_family
def test_a_config_without_its_defaults_reads_as_transformers_completes_it(family):
    omitted = {*family.defaults, "hidden_act", "initializer_range", "rms_norm_eps"}
    omitted |= {"tie_word_embeddings", "rope_parameters", "layer_types"}
    omitted |= {*family.spellings.values(), "per_layer_config"}
    omitted -= {"hidden_size_per_layer_input"}  # its default is refused
    sparse = {key: value for key, value in config_json(family).items() if key not in omitted}
    if family.model_type == "gemma4_text":
        sparse["top_k_experts"] = 2  # it has no default
    completed = transformers.AutoConfig.for_model(**sparse).to_diff_dict()
    assert read_config(sparse) == read_config(completed)


@each_family
def test_an_unknown_setting_is_refused_unless_it_is_off_or_ignored(family):
    config = config_json(family)
    with pytest.raises(UnsupportedConfig, match="sets new_trick to 3"):
        read_config(config | {"new_trick": 3})
    assert read_config(config | {"new_trick": False}) == read_config(config)
    assert read_config(config | {"new_trick": 3}, ignored=["new_trick"]) == read_config(config)


@each_family
def test_a_family_is_found_by_its_names_and_only_as_a_causal_lm(family):
    for name in (family.model_type, *family.aliases):
        assert family_of({"model_type": name, "architectures": [family.architecture]}) is family
    with pytest.raises(UnsupportedConfig, match="ForTokenClassification"):
        family_of({"model_type": family.model_type, "architectures": ["ForTokenClassification"]})


# Billions of parameters, without MTP layers and Gemma's encoder. As the models' makers round them.
PUBLISHED = {
    "DeepSeek-V2-Lite": 15.7,
    "GLM-4.5-Air": 106,
    "GLM-4.7-Flash": 30,
    "MiniMax-M2": 230,
    "Mistral-7B-v0.1": 7.3,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 31.6,
    "Phi-3.5-MoE-instruct": 42,
    "Qwen3-Next-80B-A3B-Instruct": 80,
    "Qwen3-VL-30B-A3B-Instruct": 31,
    "Qwen3.5-35B-A3B": 35,
    "gemma-4-26B-A4B-it": 25.2,
    "gemma-4-31B-it": 30.7,
    "gpt-oss-20b": 20.9,
    "granite-3.1-1b-a400m-instruct": 1.33,
}


def published_config(name):
    return json.loads((Path(__file__).parent / f"published/{name}.json").read_text())


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_its_size_and_is_exported_as_its_own_family(name):
    config = published_config(name)
    Path("config.json").write_text(json.dumps(config))
    model, family = pretrained_config("."), family_of(config)
    total, _ = meta_model(model).count_parameters()
    assert total / 1e9 == pytest.approx(PUBLISHED[name], rel=0.01)
    assert choose_family(model, family.model_type) is family
    auto_class = transformers.AutoModelForCausalLM
    if model.vision:
        auto_class = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        written = transformers.AutoConfig.for_model(**family.write_config(model, 1))
        assert auto_class.from_config(written).num_parameters() == total


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("qwen3_5_35b_a3b", "Qwen3.5-35B-A3B"),
        ("qwen3_vl_30b_a3b", "Qwen3-VL-30B-A3B-Instruct"),
        ("gpt_oss_20b", "gpt-oss-20b"),
        ("glm_4_5_air", "GLM-4.5-Air"),
    ],
)
def test_a_preset_is_the_published_architecture(preset, name):
    Path("config.json").write_text(json.dumps(published_config(name)))
    models = compose(f"model={preset}").model, pretrained_config(".")
    family = family_of(published_config(name))
    ours, theirs = (dict(flatten(family.write_config(model, 1))) for model in models)
    training = {"router_aux_loss_coef", "pad_token_id", "image_token_id"}
    changed = {key.removeprefix("text_config.") for key in ours if ours[key] != theirs[key]}
    assert changed <= training


@pytest.mark.parametrize(
    ("model_type", "missing"), [("glm_moe_dsa", "indexer"), ("deepseek_v4", "hyper-connections")]
)
def test_sparse_attention_is_refused_by_name(model_type, missing):
    with pytest.raises(UnsupportedConfig, match=f"{model_type}.*sparse attention.*{missing}"):
        family_of({"model_type": model_type})
