"""Every config key has an effect: an option that does nothing is a fault.

For each key, meshmoe runs with and without a new value, and an observer (observers.py) must
see a difference. A new key fails `test_every_key_has_a_case` until it has a row in `CASES`.
"""

import ast
import contextlib
import functools
import json
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import ByteLevelBPETokenizer

from meshmoe.trainer.config.schema import key_types
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, small_run
from tests.trainer.config import observers
from tests.trainer.config.observers import TEXT

(RELEASED,) = (ROOT / "tests").glob("**/released")
FREE_LENGTH = "data=stdlib train.steps=null train.seq_length=512 train.global_batch_size=1"
FILES = f"data=text data.path={ROOT}/conf/parallel"
MIXTURE = f"data=mixture data.sources.a.path={ROOT}/LICENSE"
CHATS = f"data=tokens data.path={RELEASED}/corpus train.seq_length=120 train.global_batch_size=2"
YARN = "model.rope.scaling={kind:yarn,factor:4} model.max_position_embeddings=128"
LATENT = "model.latent.kv_rank=8 model.num_query_groups=null model.qk_norm=none"
DENSE_WIDTH = "model.moe.ffn_hidden_size=null model.ffn_hidden_size=16"
CUSTOM_MODEL = "examples.parallel_model.ParallelModel"
CUSTOM_ROUTER = "examples.cosine_router.CosineRouter"
FSDP, EP, TP, PP = (
    "parallel.world_size=2",
    "parallel=ep2_fsdp",
    "parallel=tp2_fsdp",
    "parallel=pp2_fsdp model.num_layers=4",
)
TRACED = "profile.step_start=1 train.global_batch_size=1 model.num_layers=1"
PRETRAINED = (
    "model.hidden_size=8 model.moe.num_experts=4 model.moe.ffn_hidden_size=4 data.tokenizer=bytes"
)
CLUSTER = "cluster=h100 cluster.nodes=2 cluster.devices_per_node=2 parallel=hsdp"

# In each table, a row is the key's new value, or (the settings that it needs, its new value).
# SAVED stands for the folder of the fixture `saved`.
CHANGES_METRICS = {
    "seed": "1",
    "precision": "bf16",
    "train.steps": "2",
    "train.tokens": (f"{FREE_LENGTH} train.tokens=512", "1100"),
    "train.epochs": (f"{FREE_LENGTH} train.epochs=2e-4", "4e-4"),
    "train.seq_length": "8",
    "train.global_batch_size": "12",
    "train.max_grad_norm": "null",
    "train.log_every": ("eval.every=0", "5"),
    "train.peak_flops": "1e12",
    "model.hidden_size": "16",
    "model.num_layers": "1",
    "model.num_attention_heads": "2",
    "model.num_query_groups": "1",
    "model.head_dim": "4",
    "model.vocab_size": "300",
    "model.tie_embeddings": "true",
    "model.init_std": "0.1",
    "model.norm_eps": "0.01",
    "model.rope.theta": "10",
    "model.qk_norm": "all_heads",
    "model.attention_bias": "qkv",
    "model.sliding_window": "4",
    "model.sliding_layers": ("model.sliding_window=4", "[0]"),
    "model.pad_token_id": "32",
    "model.max_position_embeddings": (YARN, "8"),
    "model.rope.scaling.kind": (YARN, "linear"),
    "model.rope.scaling.factor": (YARN, "2"),
    "model.rope.scaling.original_max_position_embeddings": (YARN, "8"),
    "model.rope.scaling.beta_fast": (YARN, "2"),
    "model.rope.scaling.beta_slow": (YARN, "0.01"),
    "model.rope.scaling.truncate": (YARN, "false"),
    "model.rope.scaling.attention_factor": (YARN, "2"),
    "model.rope.scaling.mscale": (f"{YARN} model.rope.scaling.mscale_all_dim=1", "2"),
    "model.rope.scaling.mscale_all_dim": (f"{YARN} model.rope.scaling.mscale=1", "2"),
    "model.rope.scaling.low_freq_factor": (f"{YARN} model.rope.scaling.kind=llama3", "0.1"),
    "model.rope.scaling.high_freq_factor": (f"{YARN} model.rope.scaling.kind=llama3", "50"),
    "model.latent.kv_rank": (LATENT, "4"),
    "model.latent.q_rank": (LATENT, "4"),
    "model.latent.rope_dim": (LATENT, "2"),
    "model.latent.value_dim": (LATENT, "4"),
    "model.latent.interleaved": (LATENT, "false"),
    "model.moe.shared_ffn_hidden_size": ("model.moe.num_shared_experts=1", "4"),
    "model.moe.dense_layers": "[0]",
    "train.freeze": "[head]",
    "model.moe.num_experts": "4",
    "model.moe.top_k": "3",
    "model.moe.ffn_hidden_size": "8",
    "model.moe.balance_loss_weight": "1",
    "model.moe.z_loss_weight": "1",
    "model.ffn_hidden_size": ("model.moe.ffn_hidden_size=null", "8"),
    "model.expansion_ratio": ("model.moe.ffn_hidden_size=null", "2"),
    "model.moe.gated": "false",
    "model.moe.activation": "relu",
    "model.moe.num_shared_experts": "1",
    "model.moe.shared_expert_gate": ("model.moe.num_shared_experts=1", "true"),
    "model.moe.first_dense_layers": "1",
    "model.moe.dense_every": "2",
    "model.moe.moe_every": "2",
    "model.moe.capacity_factor": "1",
    "model.moe.lbl_process_group": "none",
    "model.moe.router.score": "sigmoid",
    "model.moe.router.renormalize": "false",
    "model.moe.router.scale": "2",
    "model.moe.router.num_groups": "3",
    "model.moe.router.top_groups": ("model.moe.router.num_groups=3", "2"),
    "model.moe.router.group_score": ("model.moe.router.num_groups=3", "max"),
    "model.moe.router.jitter": "0.1",
    "model.moe.router.bias_update_rate": ("model.moe.balance_loss_weight=0", "0.01"),
    "model.moe.router.force_balance": "true",
    "data.shuffle": "false",
    "data.eval_fraction": "0.5",
    "data.mask_documents": (f"{FILES} train.seq_length=256", "true"),
    "data.end_token": (f"{TEXT} data.mask_documents=true data.end_token=10", "32"),
    "data.skip_steps": "[[2,3]]",
    "optimizer.kind": "sgd",
    "optimizer.lr": "0.01",
    "optimizer.betas": "[0.5,0.6]",
    "optimizer.eps": "0.01",
    "optimizer.momentum": ("optimizer=sgd", "0.9"),
    "optimizer.weight_decay": "5",
    "optimizer.no_decay": "[]",
    "schedule.kind": ("train.steps=5", "wsd"),
    "schedule.warmup_steps": "3",
    "schedule.decay_steps": "1",
    "schedule.decay_shape": ("train.steps=5", "sqrt"),
    "schedule.min_lr_ratio": "0.5",
    "eval.every": "3",
    "eval.batches": "2",
    "eval.sets": (FILES, f"{{licence:'{ROOT}/LICENSE'}}"),
    "model.path": (PRETRAINED, f"{RELEASED}/model"),
    "model._target_": CUSTOM_MODEL,
    "model.arguments": (f"model._target_={CUSTOM_MODEL}", "{gain:2}"),
    "model.moe.router._target_": CUSTOM_ROUTER,
    "model.moe.router.arguments": (f"model.moe.router._target_={CUSTOM_ROUTER}", "{sharpness:2}"),
    "data.path": (TEXT, f"{ROOT}/conf/parallel"),
    "data.sources": (MIXTURE, f"{{b:{{path:'{ROOT}/conf/parallel'}}}}"),
    "data.tokenizer": (TEXT, "SAVED/tokenizer"),
    "data.too_long": (f"{CHATS} data.too_long=drop", "truncate"),
    "checkpoint.resume_from": "SAVED/moe",
    "checkpoint.init_from": "SAVED/moe",
}

CHANGES_OPERATIONS = {
    "train.micro_batch_size": "2",
    "model.make_vocab_size_divisible_by": (TP, "96"),
    "model.moe.router.bias": "true",
    "parallel.world_size": "2",
    "parallel.data_parallel_size": "2",
    "parallel.fully_shard_parallel_size": (FSDP, "1"),
    "parallel.expert_fully_shard_parallel_size": (FSDP, "1"),
    "parallel.expert_parallel_size": (FSDP, "2"),
    "parallel.expert_tensor_parallel_size": (FSDP, "2"),
    "parallel.tensor_parallel_size": (FSDP, "2"),
    "parallel.ulysses_parallel_size": (FSDP, "2"),
    "parallel.ring_attention_size": (FSDP, "2"),
    "parallel.pipeline_parallel_size": (FSDP, "2"),
    "parallel.sequence_parallel": (TP, "false"),
    "parallel.pipeline_schedule": (PP, "gpipe"),
    "parallel.virtual_pipeline_size": (PP, "2"),
    "parallel.layers_per_virtual_stage": (PP, "1"),
    "parallel.layers_per_stage": (PP, "[1,3]"),
    "parallel.keep_weights_gathered": (f"{FSDP} train.micro_batch_size=1", "false"),
    # Projections are sharded in pairs, so these two keys can only change together.
    "tp_plan.colwise_parallel": (TP, "[] tp_plan.rowwise_parallel=[]"),
    "tp_plan.rowwise_parallel": (TP, "[] tp_plan.colwise_parallel=[]"),
    "tp_plan.sequence_parallel": (TP, "[]"),
    "fsdp_plan.apply_modules": (FSDP, "[layers.1]"),
    "fsdp_plan.ignored_modules": (FSDP, "[embed]"),
    "fsdp_plan.hook_modules": (f"{FSDP} fsdp_plan=sublayers", "[layers.0]"),
    "fsdp_plan.param_dtype": (FSDP, "bf16"),
    "fsdp_plan.reduce_dtype": (FSDP, "bf16"),
    "fsdp_plan.output_dtype": (FSDP, "bf16"),
    "fsdp_plan.cast_forward_inputs": (f"{FSDP} fsdp_plan.output_dtype=bf16", "true"),
    "fsdp_plan.reshard_after_forward": (FSDP, "false"),
    "fsdp_plan.num_to_forward_prefetch": (FSDP, "0"),
    "fsdp_plan.num_to_backward_prefetch": (FSDP, "0"),
    "fsdp_plan.pregather": (FSDP, "true"),
    "fsdp_plan.cpu_offload": "true",
    "ep_plan.apply_modules": (EP, "[layers.0]"),
    "ep_plan.apply_efsdp_modules": (FSDP, "[]"),
    "ep_plan.dispatcher": (EP, "allgather"),
    "ep_plan.num_chunks": (f"{EP} ep_plan=mc2", "3"),
    "ep_plan.backend": "reference",
    "recompute_plan.apply_modules": "[layers.0]",
    "recompute_plan.kind": ("recompute_plan=full", "selective"),
    "recompute_plan.method": ("recompute_plan=full", "block"),
    "recompute_plan.num_layers": ("recompute_plan=full", "2"),
    "recompute_plan.use_reentrant": ("recompute_plan=full", "true"),
}

CASES = {
    observers.metrics: CHANGES_METRICS,
    observers.operations: CHANGES_OPERATIONS,
    observers.metrics_through_hydra: {"model.base_lr": "0.01"},
    observers.steps_before_failing: {
        "train.max_skipped_steps": ("optimizer=sgd optimizer.lr=1e38 train.steps=6", "1"),
    },
    observers.files: {
        "run_dir": "elsewhere",
        "checkpoint.every": "1",
        "checkpoint.keep": ("checkpoint.every=1", "1"),
        "checkpoint.keep_every": "2",
        "logger.kind": "tensorboard",
        "profile.step_start": "1",
    },
    observers.profile: {
        "profile.step_end": (TRACED, "2"),
        "profile.level": (TRACED, "0"),
        "profile.with_stack": (TRACED, "true"),
        "profile.with_memory": (TRACED, "true"),
        "profile.record_shapes": (TRACED, "true"),
    },
    observers.torch_calls: {
        "train.compile": "true",
        "parallel.timeout_seconds": "7777",
        "checkpoint.background": ("checkpoint.every=2 checkpoint.background=true", "false"),
    },
    observers.wandb_arguments: {
        "logger.project": "p",
        "logger.entity": "e",
        "logger.name": "n",
        "logger.group": "g",
        "logger.tags": "[t]",
    },
    observers.plan: {
        "parallel.search": (CLUSTER, "[recompute]"),
        "cluster.nodes": (CLUSTER, "4"),
        "cluster.devices_per_node": (CLUSTER, "4"),
        "cluster.memory_bytes": (CLUSTER, "1000"),
        "cluster.reserved_bytes": (CLUSTER, "84943715000"),
        "cluster.flops": (f"{CLUSTER} precision=bf16", "1e9"),
        "cluster.fp32_flops": (CLUSTER, "1e9"),
        "cluster.memory_bandwidth": (CLUSTER, "1e6"),
        "cluster.node_bandwidth": (CLUSTER, "1e6"),
        "cluster.network_bandwidth": (CLUSTER, "1e6"),
    },
}
OBSERVER_OF = {key: observer for observer, table in CASES.items() for key in table}

# The settings of these rows are refused alone, and train once the key is set.
MAKES_A_RUN_POSSIBLE = {
    "data.kind": (f"{CHATS} data.too_long=drop data.kind=text", "tokens"),
    "cluster.gpu": (
        "cluster=h100 cluster.gpu=null cluster.nodes=2 cluster.devices_per_node=1 "
        "parallel.search=[recompute]",
        "H100",
    ),
    "model.upcycle": ("checkpoint.init_from=SAVED/dense data.tokenizer=bytes", "true"),
    "model.ignore_settings": (f"{PRETRAINED} model.path=SAVED/with_dropout", "[attention_dropout]"),
}

# These show only on a GPU, under Triton's interpreter, against a hub, after a rank is killed, or on
# a measured machine. The tests that have that equipment must set them.
NEEDS_EQUIPMENT = [
    "device",
    "kernels.attention",
    "kernels.norm",
    "kernels.rope",
    "kernels.router",
    "kernels.permute",
    "kernels.loss",
    "model.revision",
    "launch.max_restarts",
    "profile.with_cpu",
    "cluster.calibration",
]

# Set without the settings that they need, these would do nothing or cannot work.
REFUSED_ALONE = {
    "data.kind": "text",
    "data.path": "some.txt",
    "data.sources": "{a:{path:some.txt}}",
    "data.tokenizer": "null",
    "ep_plan.num_chunks": "3",
    "kernels.attention": "cudnn",
    "model.upcycle": "true",
    "model.rope.scaling.factor": "2",
    "model.latent.q_rank": "4",
    "model.arguments": "{a:1}",
    "model.moe.router.arguments": "{a:1}",
    "model.ffn_hidden_size": "8",
    "model.expansion_ratio": "2",
    "model.moe.shared_expert_gate": "true",
    "model.moe.router.top_groups": "2",
    "model.moe.router.group_score": "max",
    "optimizer.momentum": "0.9",
    "recompute_plan.use_reentrant": "true",
    "recompute_plan.kind": "selective",
    "recompute_plan.method": "block",
    "recompute_plan.num_layers": "2",
    "profile.step_end": "2",
    "profile.level": "0",
    "profile.with_cpu": "false",
    "profile.with_stack": "true",
    "profile.with_memory": "true",
    "profile.record_shapes": "true",
    "logger.project": "p",
    "logger.entity": "e",
    "logger.name": "n",
    "logger.group": "g",
    "logger.tags": "[t]",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with two finished runs, a tokenizer, and a model with an unsupported setting."""
    folder = tmp_path_factory.mktemp("saved")
    with contextlib.chdir(folder):
        small_run(f"run_dir={folder}/moe train.steps=1 train.global_batch_size=4 {TEXT}")
        small_run(f"run_dir={folder}/dense train.steps=1 model.moe.num_experts=0 {DENSE_WIDTH}")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(ROOT / "LICENSE")], vocab_size=300, show_progress=False)
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    config = shutil.copytree(RELEASED / "model", folder / "with_dropout") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_dropout": 0.1}))
    return folder


@pytest.fixture(scope="module")
def observe(ranks, saved):
    """Return a cached `observe(observer, overrides)`: many keys have the same baseline."""

    @functools.cache
    def run(observer, overrides):
        overrides = overrides.replace("SAVED", str(saved))
        if observer is observers.operations:
            return observer(overrides, ranks)
        return observer(overrides)

    return run


def assert_has_effect(observe, observer, key, row):
    settings, value = row if isinstance(row, tuple) else ("", row)
    changed = observe(observer, f"{settings} {key}={value}") != observe(observer, settings)
    assert changed, f"{key}={value} has no effect on {observer.__name__}"


def test_every_key_has_a_case():
    assert sorted([*OBSERVER_OF, *MAKES_A_RUN_POSSIBLE, *NEEDS_EQUIPMENT]) == sorted(key_types())


@pytest.mark.slow
@pytest.mark.parametrize("key", OBSERVER_OF)
def test_key_has_an_effect(key, observe):
    observer = OBSERVER_OF[key]
    assert_has_effect(observe, observer, key, CASES[observer][key])


@pytest.mark.parametrize("key", REFUSED_ALONE)
def test_key_is_refused_alone(key):
    with pytest.raises(UserError, match=key.partition(".")[0]):
        small_run(f"{key}={REFUSED_ALONE[key]}")


@pytest.mark.slow
@pytest.mark.parametrize("key", MAKES_A_RUN_POSSIBLE)
def test_key_makes_a_run_possible(key, observe):
    settings, value = MAKES_A_RUN_POSSIBLE[key]
    with pytest.raises(UserError):
        observe(observers.metrics, settings)
    assert observe(observers.metrics, f"{settings} {key}={value}")


@pytest.mark.slow
@pytest.mark.parametrize("observer", CASES)
def test_a_key_that_does_nothing_is_caught(observer, observe):
    """An observer that saw noise, or an echo of the config, would let every key pass."""
    rows = [row for row in CASES[observer].values() if isinstance(row, tuple)]
    settings = rows[0][0] if rows else ""
    with pytest.raises(AssertionError, match="has no effect"):
        # No run here saves that many checkpoints.
        assert_has_effect(observe, observer, "checkpoint.keep", (settings, "99"))


def strings_in(node, constants):
    """Yield the string literals in `node`, and those of the module's constants that it uses."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.Constant) and isinstance(inner.value, str):
            yield inner.value
        elif isinstance(inner, ast.Name) and inner.id in constants:
            yield from strings_in(constants[inner.id], {})


@functools.cache
def keys_set_by_other_tests():
    """Return the keys that a test sets and then asserts on. Expecting an error does not count."""
    keys = set()
    for file in set((ROOT / "tests").rglob("test_*.py")) - {Path(__file__)}:
        module = ast.parse(file.read_text()).body
        constants = {ast.unparse(n.targets[0]): n.value for n in module if type(n) is ast.Assign}
        for test in module:
            if not (isinstance(test, ast.FunctionDef) and test.name.startswith("test_")):
                continue
            source = ast.unparse(test)
            if "assert " in source and "pytest.raises" not in source:
                for text in strings_in(test, constants):
                    # `key=value`, or a dotted key on its own that an f-string completes.
                    keys.update(re.findall(r"[\w.]+(?==)|^\w+\.[\w.]+$", text))
    return keys


@pytest.mark.parametrize("key", NEEDS_EQUIPMENT)
def test_key_is_set_by_a_test_that_has_the_equipment(key):
    assert key in keys_set_by_other_tests()
