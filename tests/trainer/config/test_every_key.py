"""No key is accepted and then does nothing. A new key fails here until it has a row."""

import functools
import re
from pathlib import Path

import pytest

from meshmoe.trainer.config.schema import key_types
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, small_run

BASE = "eval.every=2 eval.batches=1 train.steps=5"
FREE_LENGTH = "train.steps=null train.seq_length=512 train.global_batch_size=1"
FILES = f"data=text data.path={ROOT}/conf/parallel"
YARN = "model.rope.scaling={kind:yarn,factor:4} model.max_position_embeddings=128"
LATENT = "model.latent.kv_rank=8 model.num_query_groups=null model.qk_norm=none"

# Changed alone (after the settings in a tuple), these change metrics.jsonl.
CHANGES_METRICS = {
    "seed": "1",
    "precision": "bf16",
    "train.steps": "4",
    "train.tokens": (f"{FREE_LENGTH} train.tokens=512", "1100"),
    "train.epochs": (f"{FREE_LENGTH} train.epochs=2e-4", "4e-4"),
    "train.seq_length": "8",
    "train.global_batch_size": "12",
    "train.max_grad_norm": "null",
    "train.log_every": "5",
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
    "data.mask_documents": (FILES, "true"),
    "data.end_token": (
        f"data=text data.path={ROOT}/LICENSE data.mask_documents=true data.end_token=10",
        "32",
    ),
    "data.skip_steps": "[[2,3]]",
    "optimizer.kind": "sgd",
    "optimizer.lr": "0.01",
    "optimizer.betas": "[0.5,0.6]",
    "optimizer.eps": "0.01",
    "optimizer.momentum": ("optimizer=sgd", "0.9"),
    "optimizer.weight_decay": "5",
    "optimizer.no_decay": "[]",
    "schedule.kind": "wsd",
    "schedule.warmup_steps": "3",
    "schedule.decay_steps": "2",
    "schedule.decay_shape": "sqrt",
    "schedule.min_lr_ratio": "0.5",
    "eval.every": "3",
    "eval.batches": "2",
    "eval.sets": f"{{licence:'{ROOT}/LICENSE'}}",
}

# Changed alone, these would do nothing, or cannot work.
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

# These change how a run goes and not what it learns. Each names the test that sees its effect.
SEEN_BY = {
    "run_dir": "test_a_runs_folder",
    "device": "test_refused_before_any_rank_starts",
    "train.micro_batch_size": "test_zero1_gathers_and_reduces_once_a_step",
    "train.max_skipped_steps": "test_a_loss_that_stays_non_finite_stops_the_run",
    "model.path": "test_logits_and_gradients_are_transformers",
    "model.revision": "test_a_revision_chooses_config_tokenizer_and_weights",
    "model.ignore_settings": "test_a_refused_setting_can_be_passed_over_by_name",
    "model.moe.router.bias": "test_three_sgd_steps_give_transformers_weights",
    "model._target_": "test_a_users_classes_learn_what_one_process_learns",
    "model.moe.router._target_": "test_a_users_classes_learn_what_one_process_learns",
    "parallel.world_size": "test_open_sizes_take_the_ranks_that_remain",
    "parallel.data_parallel_size": "test_open_sizes_take_the_ranks_that_remain",
    "parallel.fully_shard_parallel_size": "test_ddp_only_all_reduces",
    "parallel.expert_parallel_size": "test_tokens_travel_only_in_the_chosen_layers",
    "parallel.expert_fully_shard_parallel_size": "test_ddp_only_all_reduces",
    "parallel.expert_tensor_parallel_size": "test_tensor_ranks_compute_no_token_twice",
    "parallel.tensor_parallel_size": "test_the_tensor_plan_chooses_what_is_cut",
    "parallel.sequence_parallel": "test_the_tensor_plan_chooses_what_is_cut",
    "parallel.ulysses_parallel_size": "test_ulysses_trades_twice_a_layer",
    "parallel.ring_attention_size": "test_ring_ranks_do_equal_work_on_one_block_at_a_time",
    "parallel.pipeline_parallel_size": "test_which_layers_a_pipeline_rank_holds",
    "parallel.pipeline_schedule": "test_each_schedule_has_its_own_order",
    "parallel.virtual_pipeline_size": "test_which_layers_a_pipeline_rank_holds",
    "parallel.layers_per_virtual_stage": "test_which_layers_a_pipeline_rank_holds",
    "parallel.layers_per_stage": "test_which_layers_a_pipeline_rank_holds",
    "tp_plan.colwise_parallel": "test_the_tensor_plan_chooses_what_is_cut",
    "tp_plan.rowwise_parallel": "test_the_tensor_plan_chooses_what_is_cut",
    "tp_plan.sequence_parallel": "test_the_tensor_plan_chooses_what_is_cut",
    "model.make_vocab_size_divisible_by": "test_the_tensor_plan_chooses_what_is_cut",
    "parallel.keep_weights_gathered": "test_zero1_gathers_and_reduces_once_a_step",
    "parallel.timeout_seconds": "test_timeout_holds_on_a_subgroup",
    "fsdp_plan.apply_modules": "test_apply_modules_chooses_the_units",
    "fsdp_plan.ignored_modules": "test_what_a_rank_holds",
    "fsdp_plan.hook_modules": "test_hook_modules_gather_and_free_the_units_inside_them",
    "fsdp_plan.param_dtype": "test_dtypes",
    "fsdp_plan.reduce_dtype": "test_dtypes",
    "fsdp_plan.output_dtype": "test_dtypes",
    "fsdp_plan.cast_forward_inputs": "test_dtypes",
    "fsdp_plan.reshard_after_forward": "test_reshard_after_forward",
    "fsdp_plan.num_to_forward_prefetch": "test_forward_prefetch",
    "fsdp_plan.num_to_backward_prefetch": "test_backward_prefetch",
    "fsdp_plan.pregather": "test_pregather_starts_before_the_tokens_are_counted",
    "fsdp_plan.cpu_offload": "test_what_a_rank_holds",
    "ep_plan.apply_modules": "test_tokens_travel_only_in_the_chosen_layers",
    "ep_plan.apply_efsdp_modules": "test_what_a_rank_holds",
    "ep_plan.dispatcher": "test_each_dispatcher_uses_its_own_collectives",
    "ep_plan.num_chunks": "test_each_dispatcher_uses_its_own_collectives",
    "ep_plan.backend": "test_what_a_rank_holds",
    **{
        f"kernels.{name}": "test_each_kernel_key_launches_its_kernels"
        for name in ("norm", "rope", "router", "permute", "loss")
    },
    "recompute_plan.apply_modules": "test_recompute_reruns_the_chosen_modules_and_gathers_no_more",
    "recompute_plan.use_reentrant": "test_only_reentrant_recompute_first_runs_without_a_graph",
    "recompute_plan.kind": "test_selective_keeps_less_and_repeats_no_product_or_collective",
    "recompute_plan.method": "test_which_layers_are_recomputed_and_what_they_keep",
    "recompute_plan.num_layers": "test_which_layers_are_recomputed_and_what_they_keep",
    "train.compile": "test_layers_share_their_graphs_and_routing_never_recompiles",
    "profile.step_start": "test_each_rank_writes_a_trace_and_the_shares_are_printed",
    "profile.step_end": "test_each_rank_writes_a_trace_and_the_shares_are_printed",
    "profile.level": "test_each_setting_changes_the_trace",
    "profile.with_cpu": "test_without_the_host_a_trace_has_only_kernels",
    "profile.with_stack": "test_each_setting_changes_the_trace",
    "profile.with_memory": "test_each_setting_changes_the_trace",
    "profile.record_shapes": "test_each_setting_changes_the_trace",
    "data.too_long": "test_a_length_must_fit_the_conversations_unless_too_long_says",
    "model.base_lr": "test_each_public_preset_has_a_rate_that_gives_way_to_any_other",
    "checkpoint.every": "test_keep_and_keep_every",
    "checkpoint.keep": "test_keep_and_keep_every",
    "checkpoint.keep_every": "test_keep_and_keep_every",
    "checkpoint.background": "test_a_background_save_holds_its_own_step_while_training_goes_on",
    "checkpoint.resume_from": "test_a_branched_decay_is_the_run_that_was_planned_so",
    "checkpoint.init_from": "test_init_from_takes_the_weights_only",
    "launch.max_restarts": "test_max_restarts_brings_the_ranks_back_to_the_same_folder",
    "parallel.search": "test_the_search_key_says_what_is_open",
    "cluster.gpu": "test_the_largest_plan_needs_no_torch_and_little_time",
    "cluster.nodes": "test_where_nothing_fits_it_names_the_fewest_nodes",
    "cluster.devices_per_node": "test_an_axis_pays_for_the_link_that_it_crosses",
    "cluster.memory_bytes": "test_less_memory_brings_recompute_and_costs_time",
    "cluster.calibration": "test_this_machine_is_measured_once",
    **{
        f"cluster.{key}": "test_each_figure_of_a_cluster_counts"
        for key in (
            "reserved_bytes",
            "flops",
            "fp32_flops",
            "memory_bandwidth",
            "node_bandwidth",
            "network_bandwidth",
        )
    },
    "logger.kind": "test_wandb_gets_one_run_for_each_job",
}


def learnt(*overrides):
    varying = ("tokens_per_second", "peak_memory_bytes")
    rows = small_run(BASE, *overrides)
    return [{key: value for key, value in row.items() if key not in varying} for row in rows]


baseline = functools.cache(learnt)


def test_every_key_has_a_row():
    assert {*CHANGES_METRICS, *REFUSED_ALONE, *SEEN_BY} == set(key_types())
    source = "".join(file.read_text() for file in Path(ROOT, "tests").rglob("test_*.py"))
    assert set(SEEN_BY.values()) <= set(re.findall(r"def (test_\w+)", source))


def test_the_same_config_gives_the_same_metrics():
    assert learnt("") == baseline("")


@pytest.mark.parametrize("key", CHANGES_METRICS)
def test_key_changes_the_metrics(key):
    row = CHANGES_METRICS[key]
    settings, value = row if isinstance(row, tuple) else ("", row)
    assert learnt(settings, f"{key}={value}") != baseline(settings)


@pytest.mark.parametrize("key", REFUSED_ALONE)
def test_key_is_refused_alone(key):
    with pytest.raises(UserError, match=key.partition(".")[0]):
        learnt(f"{key}={REFUSED_ALONE[key]}")
