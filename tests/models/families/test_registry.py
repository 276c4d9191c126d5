"""What must hold for every family's config translation. A new family is covered once registered.

tests/trainer/pretrained compares the weights, logits and gradients with transformers.
"""

import importlib
import pkgutil

import pytest
import transformers

from meshmoe.models import families
from meshmoe.models.families.base import Family
from meshmoe.models.families.hf_config import UnsupportedConfig
from meshmoe.models.families.registry import FAMILIES, family_of, read_config
from tests.trainer.pretrained.helpers import CASES, small_hf_config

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
    assert defined <= CASES.keys()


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
