"""A LoRA run's frozen base: how it is stored, pinned, resumed and merged."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from meshmoe import load_model
from meshmoe.models.adapters import is_adapter
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.commands import train
from tests.helpers import CPU, PAIRS, column, compose, read_metrics, small_job, small_run
from tests.trainer.checkpoint.helpers import flip_a_bit, step_folder
from tests.trainer.pretrained.helpers import (
    exported,
    job_for,
    load,
    meshmoe,
    save,
    some_tokens,
    trained,
    transformers_loss,
)

LORA = "lora=all lora.rank=2 optimizer.lr=0.02"
UPCYCLED = "model.upcycle=true model.moe.num_experts=4"
FIXTURE = Path(__file__).parents[1] / "checkpoint/format_2"


def state_after_a_backward(job):
    run = build(job, CPU)
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        run.stepper.backward(run.batches(1))
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    shards = run.stepper.model.shards
    found = {one.name: (str(one.weight.dtype), one.parameter.grad is not None) for one in shards}
    return found, set(run.stepper.optimizer.state), largest


def test_frozen_weights_have_no_gradient_master_copy_or_optimizer_state(ranks):
    shape = "model.hidden_size=128 model.moe.ffn_hidden_size=128 train.global_batch_size=1"
    job = small_job(LORA, "precision=bf16", shape)
    ((found, with_state, largest),) = ranks(1, state_after_a_backward, job)
    assert with_state == set(filter(is_adapter, found))
    assert {found[name] for name in with_state} == {("torch.float32", True)}
    for name in ("embed.weight", "layers.0.attention.q_proj.weight", "layers.1.moe.experts.w_in"):
        assert found[name] == ("torch.bfloat16", False)
    assert largest < 128 * 128 * 12 * 2  # the smaller stack of experts, in bf16


def packed_shards(job):
    shards = build(job, CPU).stepper.model.shards
    return [(one.name, one.offsets, one.weight.numpy()) for one in shards if one.spec.nf4]


@pytest.mark.slow
def test_nf4_has_the_same_bytes_in_any_layout(ranks):
    folder, nf4 = save("qwen2_moe", hidden_size=72), "lora=all lora.base_dtype=nf4"
    expected = {name: one for name, _, one in ranks(1, packed_shards, job_for(folder, nf4))[0]}
    assert any("experts.w_out" in name for name in expected)
    layout = "parallel=tp2_fsdp parallel.world_size=4 parallel.expert_tensor_parallel_size=2"
    for local in ranks(4, packed_shards, job_for(folder, nf4, layout)):
        assert {name for name, _, _ in local} == expected.keys()
        for name, offsets, shard in local:
            index = tuple(slice(at, at + n) for at, n in zip(offsets, shard.shape, strict=True))
            assert shard.size < expected[name].size and (shard == expected[name][index]).all()


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("qwen2_moe", "lora.base_dtype=bf16"),
        ("gpt_oss", "lora.base_dtype=nf4"),
        ("mistral", UPCYCLED),
        ("mistral", f"{UPCYCLED} lora.base_dtype=nf4 model.moe.ffn_hidden_size=12"),
    ],
)
def test_the_merged_export_has_the_loss_of_the_runs_next_step(case, settings):
    folder, settings = save(case), f"{settings} checkpoint.every=2"
    rows = trained("run", f"model.path={folder}", LORA, settings, "checkpoint.keep=null")
    merged, job = load(exported(step_folder("run", 2))), job_for(folder)
    assert transformers_loss(merged, job, 3)[0].item() == pytest.approx(rows[2]["loss"], abs=1e-5)
    assert abs(transformers_loss(load(folder), job, 3)[0].item() - rows[2]["loss"]) > 0.01


def test_merging_holds_one_expert_at_a_time():
    trained(
        "run", f"model.path={save('mixtral', num_local_experts=32, intermediate_size=512)}", LORA
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        exported("run")
    operators = [event for event in profile.events() if "aten" in event.name]  # not mapped files
    assert 0 < max(event.cpu_memory_usage for event in operators) <= 4 * 2 * 512 * 32


def test_a_changed_or_missing_base_is_an_error_and_a_moved_one_is_found(capsys):
    settings = f"model.path={save('mixtral')}", LORA
    trained("run", *settings, "train.steps=2")
    logits = load_model("run").logits(some_tokens())
    shutil.copytree("source", "moved")
    flip_a_bit(Path("source/model.safetensors"))
    with pytest.raises(UserError, match=r"base model has changed: model\.safetensors"):
        trained("run", *settings)
    shutil.rmtree("source")
    assert meshmoe("checkpoint export run out") != 0
    assert "The base model cannot be read" in capsys.readouterr().err
    merged = load(exported("run", "out", "--source moved"))
    torch.testing.assert_close(merged(some_tokens()).logits, logits, atol=1e-5, rtol=0)
    adapter = exported("run", "adapter", "--adapter --source moved") / "adapter_config.json"
    assert json.loads(adapter.read_text())["base_model_name_or_path"].endswith("moved")
    assert column(trained("run", *settings, "lora.base_path=moved"), "step") == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "lora=all lora.rank=2 lora.base_dtype=nf4",
        f"objective=dpo {PAIRS} router=sigmoid_bias",
        f"objective=dpo {PAIRS} lora=all",
    ],
)
def test_a_run_resumes_in_another_layout_after_a_split_and_a_merge(settings):
    settings = settings, "train.steps=4 train.global_batch_size=4 optimizer.lr=0.003"
    expected = small_run(*settings, "run_dir=one checkpoint.every=2")
    assert meshmoe("checkpoint split one/checkpoints/step-000002 parts --tp 2 --ep 2") == 0
    assert meshmoe("checkpoint merge parts merged") == 0
    rows = small_run(*settings, "checkpoint.resume_from=merged parallel=tp2_ep2_fsdp")
    assert column(rows, "loss") == pytest.approx(column(expected, "loss")[2:], abs=1e-5)


def test_a_run_does_not_prune_the_checkpoint_that_is_anothers_base():
    small_run("run_dir=parent train.steps=1 checkpoint.keep=1")
    small_run("checkpoint.init_from=parent run_dir=run", LORA)
    logits = load_model("run").logits(some_tokens())
    small_run("run_dir=parent checkpoint.every=1 checkpoint.keep=1")
    assert not step_folder("parent", 2).exists()
    assert torch.equal(load_model("run").logits(some_tokens()), logits)


def test_init_from_continues_the_adapters_or_merges_them():
    trained("run", f"model.path={save('mixtral')}", LORA)
    logits = load_model("run").logits(some_tokens())
    for name, lora in (("kept", ""), ("merged", "lora=none")):
        trained(name, "checkpoint.init_from=run train.steps=1 optimizer.lr=0", lora)
        assert (step_folder(name, 1) / "base.json").exists() == (name == "kept")
        torch.testing.assert_close(load_model(name).logits(some_tokens()), logits)
    with pytest.raises(UserError, match=r"lora\.rank: 2 -> 4"):
        trained("other", "checkpoint.init_from=run lora.rank=4")


def test_lora_brings_its_own_learning_rate():
    rates = [compose(f"model.path={save('llama')}", lora).optimizer.lr for lora in ("", "lora=all")]
    assert rates == [2e-5, 2e-4]


def test_format_2_resumes():
    """Never write this fixture again: it stands for users' LoRA and DPO checkpoints."""
    expected = json.loads((FIXTURE / "expected.json").read_text())
    shutil.copytree(FIXTURE / "step-000002", step_folder("run", 2))
    shutil.copytree(FIXTURE.with_name("released") / "model", "model")
    shutil.copytree(FIXTURE.parents[1] / "data/prepare/format_3", "pairs")
    train(compose(*expected["overrides"], "run_dir=run lora.base_path=model"))
    assert column(read_metrics("run"), "loss") == pytest.approx(expected["losses"], abs=1e-5)
