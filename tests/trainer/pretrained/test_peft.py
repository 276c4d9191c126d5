"""LoRA beside PEFT: logits and gradients, our adapters in PEFT, and PEFT's adapters here."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

from meshmoe import load_model
from meshmoe.models.adapters import is_adapter
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.driver import start_run
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.run.resume import agree_on_start
from tests.helpers import CPU, compose
from tests.trainer.checkpoint.helpers import rewrite, step_folder, tensors
from tests.trainer.pretrained.helpers import (
    CASES,
    NO_ROUTER_LOSS,
    RUN,
    UNCHANGED,
    exported,
    job_for,
    load,
    meshmoe,
    save,
    some_tokens,
    stored,
    trained,
    transformers_loss,
)

LORA = "lora=all lora.rank=3 lora.alpha=5"


def give_distinct_values(folder):
    """Make the adapters random, with no two elements equal. Return them by name."""
    file = "rank-00000.safetensors"
    # safetensors returns the names in a new order each time, which would change the draw.
    content = dict(sorted(safetensors.torch.load((folder / file).read_bytes()).items()))
    adapters = {n: one for n, one in content.items() if n.startswith("model/") and is_adapter(n)}
    sizes = [one.numel() for one in adapters.values()]
    order = torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(0))
    values = (order - sum(sizes) // 2 + 0.25) * 0.4 / sum(sizes)
    for adapter, part in zip(adapters.values(), values.split(sizes), strict=True):
        adapter.view(-1).copy_(part)
    rewrite(folder, file, safetensors.torch.save(content))
    return {name.removeprefix("model/"): one for name, one in adapters.items()}


def gradients_by_value(model, adapters):
    """Sum PEFT's gradients over its copies of each of our elements, which their values identify."""
    ours, order = torch.cat([one.flatten() for one in adapters.values()]).sort()
    sums = torch.zeros_like(ours)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        values, grads = weight[weight != 0].detach(), weight.grad[weight != 0]
        places = torch.searchsorted(ours, values)
        assert torch.equal(ours[places], values)
        sums.index_add_(0, order[places], grads)
    parts = sums.split([one.numel() for one in adapters.values()])
    return {name: part.view_as(adapters[name]) for name, part in zip(adapters, parts, strict=True)}


def first_gradients(job):
    corpus = open_corpus(job.config)
    run, _ = start_run(job, CPU, corpus, agree_on_start(job, corpus))
    run.stepper.backward(run.batches(1))
    return {one.name: one.grad.numpy() for one in run.stepper.model.trained}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_exported_adapter_has_our_logits_and_gradients_in_peft(ranks, case):
    folder = save(case)
    job = job_for(folder)
    settings = NO_ROUTER_LOSS if job.config.model.moe_layers else ""
    (row,) = trained("run", f"model.path={folder}", LORA, UNCHANGED, settings)
    assert row["loss"] == pytest.approx(transformers_loss(load(folder), job)[0].item(), abs=1e-5)

    adapters = give_distinct_values(step_folder("run", 1))
    assert any("experts" in name for name in adapters) == bool(job.config.model.moe_layers)
    out = exported("run", "adapter", "--adapter")
    model = peft.PeftModel.from_pretrained(load(folder), out, is_trainable=True).eval()
    logits = load_model("run").logits(some_tokens())
    torch.testing.assert_close(logits, model(some_tokens()).logits, atol=1e-5, rtol=0)
    assert not torch.allclose(logits, load(folder)(some_tokens()).logits, atol=1e-2)

    transformers_loss(model, job)[0].backward()
    expected = gradients_by_value(model, adapters)
    job = prepare_job(compose(RUN, "checkpoint.init_from=" + str(Path("run").absolute())))
    (gradients,) = ranks(1, first_gradients, job)
    assert gradients.keys() == expected.keys()
    for name, grad in gradients.items():
        assert (torch.from_numpy(grad) - expected[name]).norm() <= 1e-4 * expected[name].norm()

    trained("again", f"model.path={folder} lora.path=adapter", UNCHANGED)
    torch.testing.assert_close(load_model("again").logits(some_tokens()), logits, atol=1e-5, rtol=0)


def peft_adapter(case, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 1, "init_lora_weights": False} | settings)
    model = peft.get_peft_model(load(save(case)), config).eval()
    model.save_pretrained("adapter")
    return model


STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_moe", {"target_modules": ["q_proj", "o_proj"], **STACKS}),
        ("gpt_oss", {"target_modules": ["v_proj"], **STACKS, "rank_pattern": {"v_proj": 5}}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz"], "alpha_pattern": {"in_proj_qkvz": 3}}),
    ],
)
def test_a_run_starts_from_pefts_adapter_and_exports_it_merged(case, settings):
    model = peft_adapter(case, **settings)
    trained("run", "model.path=source lora.path=adapter parallel=tp2_fsdp", UNCHANGED)
    merged = load(exported("run", "out", "--transformers-only"))
    expected = model(some_tokens()).logits
    torch.testing.assert_close(merged(some_tokens()).logits, expected, atol=1e-5, rtol=0)
    assert stored("out").keys() == stored("source").keys()


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({"use_dora": True}, "", "use_dora=True, and meshmoe reads plain LoRA"),
        ({"modules_to_save": ["lm_head"]}, "", "fit no linear layer or expert.*lm_head"),
        ({}, "lora.rank=1", "needs lora.rank=2 or more"),
        ({}, "lora=attention", "which lora.apply_modules leaves out"),
    ],
)
def test_an_adapter_that_would_be_read_in_part_is_refused(settings, overrides, message):
    peft_adapter("qwen3", target_modules=["q_proj", "up_proj"], **settings)
    with pytest.raises(UserError, match=message):
        job_for("source", "lora.path=adapter", overrides)


@pytest.mark.parametrize(
    ("case", "key", "shape"),
    [
        ("mixtral", "layers.0.block_sparse_moe.experts.3.w3.lora_B", (24, 3)),
        ("qwen3_moe", "layers.1.mlp.experts.3.down_proj.lora_A", (3, 16)),
        ("gpt_oss", "layers.0.mlp.experts.base_layer.lora_A", (12, 32)),
        ("gpt_oss", "layers.0.mlp.experts.lora_B", (32, 12)),
    ],
)
def test_the_experts_have_the_form_that_vllm_reads_for_the_family(case, key, shape):
    trained("run", f"model.path={save(case)}", LORA, UNCHANGED)
    out = exported("run", "adapter", "--adapter")
    assert stored(out)[f"base_model.model.model.{key}.weight"].shape == shape
    config = json.loads((out / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (3, 5)
    assert config["base_model_name_or_path"] == str(Path("source").absolute())
    saved = tensors(step_folder("run", 1))
    assert all(is_adapter(name.split("/")[1]) for name in saved)


def test_an_adapter_needs_a_base_that_peft_can_load(capsys):
    upcycled = "model.upcycle=true model.moe.num_experts=4"
    trained("run", f"model.path={save('llama')}", upcycled, LORA, UNCHANGED)
    assert meshmoe("checkpoint export run out --adapter") != 0
    assert "this one is upcycled" in capsys.readouterr().err and not Path("out").exists()
