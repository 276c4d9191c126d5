"""Each family's logits, gradients and export, compared with transformers."""

import copy

import pytest
import torch
import transformers

import meshmoe
from meshmoe.models.build import meta_model
from meshmoe.models.families.registry import choose_family
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.micro_batch import local_micro_batch
from meshmoe.trainer.verify.compare import compare
from tests.helpers import CPU, compose
from tests.trainer.pretrained.helpers import (
    CASES,
    NO_ROUTER_LOSS,
    UNCHANGED,
    config_of,
    exported,
    job_for,
    load,
    random_model,
    save,
    some_tokens,
    store,
    stored,
    trained,
    transformers_loss,
)

# These cases turn on settings that vLLM ignores.
NOT_FOR_VLLM = "deepseek_v3 plain", "qwen3_next", "nemotron_h latent", "phimoe"


def logits_and_gradients(job):
    run = build(job, CPU)
    model = run.stepper.model
    with model.inference():
        logits = model.forward(local_micro_batch(model, run.batches(1)[0])._replace(labels=None))
    run.stepper.backward(run.batches(1))
    return logits.numpy(), [(one.name, one.offsets, one.grad.numpy()) for one in model.shards]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match_transformers(ranks, case):
    folder = save(case)
    model, job = load(folder), job_for(folder)
    loss, logits = transformers_loss(model, job)
    loss.backward()
    gradients = copy.deepcopy(model)
    for target, weight in zip(gradients.parameters(), model.parameters(), strict=True):
        if weight.grad is not None:  # ERNIE's router bias is a parameter without one
            target.data = weight.grad
    gradients.save_pretrained("gradients")  # as a model's weights, so that they get our names
    expected = dict(meshmoe.load_model("gradients").named_parameters())

    parallel, overrides = "parallel=tp2_fsdp", ""
    if job.config.model.moe_layers:
        parallel, overrides = "parallel=tp2_ep2_fsdp", NO_ROUTER_LOSS
    for size, layout in ((1, ""), (2, parallel)):
        job = job_for(folder, layout, overrides)
        logit_shards, parts = zip(*ranks(size, logits_and_gradients, job), strict=True)
        ours = torch.cat([torch.from_numpy(shard) for shard in logit_shards], -1)
        torch.testing.assert_close(ours, logits, atol=1e-5, rtol=0)
        assert {name for name, _, _ in parts[0]} == expected.keys()
        for name, offsets, part in (one for local in parts for one in local):
            index = tuple(slice(at, at + n) for at, n in zip(offsets, part.shape, strict=True))
            error = (torch.from_numpy(part) - expected[name][index]).norm()
            assert error <= 1e-4 * expected[name].norm() / size, name


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_import_then_export_changes_no_bit(case):
    model = random_model(case).bfloat16()
    for name, buffer in model.named_buffers():
        if "correction_bias" in name:
            buffer.data = torch.randn(buffer.shape)
    model.save_pretrained("source", max_shard_size="20KB")
    trained("run", "model.path=source", UNCHANGED)
    flags = ["--transformers-only"] if case in NOT_FOR_VLLM else []
    out = exported("run", "out", "--max-shard-size 30KB", *flags)
    torch.testing.assert_close(stored(out), stored("source"), rtol=0, atol=0)
    assert (out / "model.safetensors.index.json").exists()
    tokens, config = some_tokens(), config_of(out)
    assert torch.equal(load(out)(tokens).logits, load("source")(tokens).logits)
    assert (config["model_type"], config["eos_token_id"]) == (case.split()[0], 258)
    if not case.startswith(
        ("gemma4", "nemotron_h")
    ):  # transformers 4 lacks one, and RoPE the other
        assert {"rope_theta", "torch_dtype"} <= config.keys() and "rope_parameters" not in config
    assert compose(f"model.path={out}").model.rope == compose("model.path=source").model.rope


@pytest.mark.parametrize("case", ["mixtral", "deepseek_v3"])
def test_three_sgd_steps_give_transformers_weights(case):
    folder = save(case)
    settings = NO_ROUTER_LOSS, "optimizer=sgd optimizer.lr=0.3 train.max_grad_norm=null"
    trained("run", f"model=pretrained model.path={folder} parallel=ep2_fsdp", *settings)
    model, job = load(folder), job_for(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step in (1, 2, 3):
        transformers_loss(model, job, step)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        load(exported("run")).state_dict(), model.state_dict(), atol=1e-5, rtol=0
    )
    assert not torch.allclose(model.lm_head.weight, load(folder).lm_head.weight, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "size", "layout"),
    [
        ("mixtral", 4, "parallel=ring2_ulysses2_fsdp recompute_plan=selective"),
        ("qwen2_moe", 4, "parallel.ring_attention_size=4 parallel.expert_tensor_parallel_size=2"),
        ("deepseek_v3", 4, "parallel=pp2_fsdp parallel.ring_attention_size=2 optimizer=muon"),
        ("olmoe", 3, "parallel.world_size=3 train.global_batch_size=3 fsdp_plan.apply_modules=[*]"),
    ],
)
def test_each_rank_loads_its_shards_in_any_layout(ranks, case, size, layout):
    report = ranks(size, compare, job_for(save(case), layout), CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.parametrize("case", ["mixtral", "qwen2_moe", "minimax_m2", "nemotron_h", "phimoe"])
def test_stacked_experts_load_too(case):
    model = random_model(case)
    store(save(case), model.state_dict())
    assert any(name.endswith("experts.down_proj") for name in stored("source"))
    ours = meshmoe.load_model("source").logits(some_tokens())
    torch.testing.assert_close(ours, model(some_tokens()).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "nemotron_h"])
def test_a_recurrence_is_correct_over_several_chunks(case):
    ours, tokens = meshmoe.load_model(save(case)), some_tokens(150)
    torch.testing.assert_close(
        ours.logits(tokens), load("source")(tokens).logits, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("case", ["mixtral", "gpt_oss"])
def test_a_sliding_window_is_correct_over_several_query_chunks(monkeypatch, case):
    monkeypatch.setattr("meshmoe.models.attention.sdpa._WINDOW_QUERIES", 5)
    ours = meshmoe.load_model(save(case)).logits(some_tokens())
    torch.testing.assert_close(ours, load("source")(some_tokens()).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("preset", "family", "billions", "active"),
    [
        ("olmoe_1b_7b", "olmoe", 6.9, 1.3),
        ("qwen3_30b_a3b", "qwen3_moe", 30.5, 3.3),
        ("mixtral_8x7b", "mixtral", 46.7, 12.9),
        ("deepseek_v3", "deepseek_v3", 671.0, 37),
    ],
)
def test_the_presets_have_the_published_sizes(preset, family, billions, active):
    config = compose(f"model={preset}").model
    total, used = meta_model(config).count_parameters()
    last_digit = 1 if isinstance(active, int) else 0.1
    assert round(total / 1e9, 1) == billions and abs(used / 1e9 - active) < last_digit
    written = choose_family(config, None).write_config(config, 1)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**written)
        )
    assert (written["model_type"], theirs.num_parameters()) == (family, total)
