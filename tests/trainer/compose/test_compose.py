"""Presets, overrides and users' YAML files, from the command line to a `RunConfig`."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config import reference
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, SMALL, TRAIN, compose, shell, small_config

RECIPE = (
    "# @package _global_\n# Mine, é.\ntrain:\n  steps: 1e3\ndata:\n  kind: text\n  path: ~/a.txt\n"
)


def write(name, content):
    file = Path("mine", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())


def test_default_presets_agree_with_the_dataclasses():
    assert compose() == RunConfig()


# These need a model to load, and have their tests in tests/trainer/pretrained and planner.
LOADING = re.compile("pretrained|.*_(sft|q?lora|dpo)")
PRESETS = [one for one in sorted(reference.PRESETS.glob("*/*.yaml")) if not LOADING.match(one.stem)]


@pytest.mark.slow
@pytest.mark.parametrize("file", PRESETS, ids=lambda f: f.stem)
def test_every_preset_composes(file):
    required = ""
    if file.stem in ("text", "tokens", "shakespeare"):
        required = "data.path=x"
    elif file.stem == "distill":
        required = "objective.teacher=x"
    elif file.stem == "dist_train":
        required = "model=tiny_vl"
    elif file.stem == "mixture":
        required = "data.sources.a.path=x data.sources.a.weight=1"
    config = compose(f"{file.parent.name}={file.stem}", required)
    assert (config == RunConfig()) == bool(re.search("# The default|sweeper", file.read_text()))


def test_the_tests_shortcut_composes_the_same():
    typed = "model.moe.router.scale=2 router=sigmoid optimizer=sgd train.freeze=[*.router] seed=1e1"
    assert small_config(typed) == compose(*SMALL, typed)


def test_values_as_people_type_them():
    typed = [
        "train.steps=1e4",
        "data=text",
        "data.path=~/my corpus (v2)/lr=3,é.txt",
        "run_dir=007",
        "+eval.sets.a=~/a.txt",
        "eval.sets.b=b.txt",
        "fsdp_plan.apply_modules=[layers.{0-1}, head]",
        "fsdp_plan.ignored_modules=['layers.{*}.moe.router']",
        "recompute_plan.apply_modules=layers.{*}",
        "logger=wandb.yaml",
        "logger.name=${model.num_layers}-layers",
    ]
    config = App("train", typed).config()
    assert (config.train.steps, type(config.train.steps)) == (10_000, int)
    assert config.data.path == f"{Path.home()}/my corpus (v2)/lr=3,é.txt"
    assert config.run_dir == "007"
    assert config.eval.sets == {"a": f"{Path.home()}/a.txt", "b": "b.txt"}
    assert config.fsdp_plan.apply_modules == ["layers.{0-1}", "head"]
    assert config.fsdp_plan.ignored_modules == ["layers.{*}.moe.router"]
    assert config.recompute_plan.apply_modules == ["layers.{*}"]
    assert config.logger.name == "2-layers"


def test_a_users_preset_joins_a_group_with_flags_between_overrides():
    write("model/deep.yml", "defaults: [bench, _self_]\nnum_layers: 9\n")
    config = compose("seed=3 --config-dir mine model=deep")
    assert (config.seed, config.model.num_layers, config.model.hidden_size) == (3, 9, 512)


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        RECIPE.encode(),
        RECIPE.encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        f"\ufeff{RECIPE}".encode("utf-16-be"),
        RECIPE.partition("\n")[2].encode(),
        f"# A title\n{RECIPE}".encode(),
    ],
)
def test_a_yaml_file_means_the_same_however_it_was_saved(saved):
    write("experiment/x.yaml", saved)
    write("recipe.yaml", saved)
    expected = compose("train.steps=1000 data=text data.path=~/a.txt")
    for choice in ("experiment=x", "+experiment=x", "--config-name recipe"):
        assert compose("--config-dir mine", choice) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num_layer: 3\n", "Unknown key 'model.num_layer'"),
        ("a: 1\n b: 2\n", "x.yaml, line 2"),
        ("num_layers: 1\nnum_layers: 2\n", "duplicate key"),
        ("- 1\n", "key: value"),
        (b"a: \xe9\n", "not UTF-8"),
        ("a: 1\n".encode("utf-16-le"), "not UTF-8"),  # without a byte-order mark
        ("a: 1\n".encode("utf-16")[:-1], "not UTF-8"),
    ],
)
def test_a_broken_file_is_named(content, message):
    write("model/x.yaml", content)
    with pytest.raises(UserError, match=message):
        compose("--config-dir mine model=x")


def test_a_suffix_in_capitals_is_found():
    write("model/wide.YAML", "hidden_size: 64")
    write("long.YML", "seed: 4")
    config = compose("--config-dir mine --config-name long.YML model=wide")
    assert (config.model.hidden_size, config.seed) == (64, 4)


@pytest.mark.parametrize("folder", ["conf", "meshmoe/conf"])
def test_the_packaged_folder_as_config_dir_does_not_shadow_itself(folder):
    assert App("train", ["--config-dir", str(ROOT / folder)]).config() == RunConfig()


def test_a_preset_that_a_packaged_one_would_shadow_is_an_error():
    write("model/bench.yaml", "num_layers: 9\n")
    with pytest.raises(UserError, match=r"mine/model/bench\.yaml would be ignored"):
        compose("--config-dir mine model=bench")


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["experiment=x", "--config-name recipe"])
def test_a_preset_that_a_recipe_would_override_is_an_error(choice):
    recipe = "# @package _global_\nparallel:\n  expert_parallel_size: 4\noptimizer:\n  lr: 0.5\n"
    write("experiment/x.yaml", recipe)
    write("recipe.yaml", recipe)
    mine = f"--config-dir mine {choice}"
    for preset in ("ep2_fsdp", "fsdp"):
        with pytest.raises(UserError, match=f"parallel={preset} would be overridden.*to 4"):
            compose(mine, f"parallel={preset}")
    assert compose(mine, "parallel=ep4_fsdp optimizer=sgd").optimizer.lr == 0.5
    explicit = compose(mine, "parallel=ep2_fsdp parallel.expert_parallel_size=2")
    assert explicit.parallel.expert_parallel_size == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "defaults",
    [
        "[config, {override model: bench}, _self_]",
        "[_self_, config, {model: bench}]",
        "[{model: bench}]",
    ],
)
def test_a_main_file_keeps_its_values_whatever_its_defaults_list(defaults):
    write("main.yaml", f"defaults: {defaults}\ntrain:\n  steps: 7\n")
    expected = compose("model=bench train.steps=7 parallel=ep2_fsdp")
    assert compose("--config-dir mine --config-name main parallel=ep2_fsdp") == expected


def test_a_router_preset_refines_a_model_preset():
    write("model/x.yaml", "moe:\n  router:\n    score: sigmoid\n    jitter: 0.1\n")
    assert compose("--config-dir mine model=x").model.moe.router.score == "sigmoid"
    router = compose("--config-dir mine model=x router=softmax").model.moe.router
    assert (router.score, router.jitter) == ("softmax", 0.1)


def test_a_users_router_preset_needs_no_package_line():
    write("router/x.yaml", "scale: 3\n")
    assert compose("--config-dir mine router=x").model.moe.router.scale == 3


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--help"], ["--cfg", "job"]])
def test_help_and_cfg_answer_without_torch(flags):
    result = shell(sys.executable, "-X", "importtime", TRAIN[1], "parallel=ep8_fsdp", *flags)
    assert "expert_parallel_size: 8" in result.stdout
    assert " torch" not in result.stderr
    if "--cfg" in flags:
        assert yaml.safe_load(result.stdout)["seed"] == 0


@pytest.mark.slow
def test_cfg_escapes_what_the_terminals_encoding_lacks(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = shell(*TRAIN, "run_dir=café", "--cfg", "job", "-p", "run_dir")
    assert (result.returncode, result.stdout) == (0, "caf\\xe9\n")


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference.render() + "\n", "run `make docs`"
