"""A pretrained model's files as they come, the user's overrides, and what is refused."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import meshmoe
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.tensor_files import TensorFiles
from tests.helpers import column, compose
from tests.trainer.pretrained.helpers import (
    UNCHANGED,
    assert_same_logits,
    config_of,
    edit_config,
    exported,
    job_for,
    load,
    save,
    some_tokens,
    store,
    stored,
    trained,
)

QUERY = "model.layers.0.self_attn.q_proj.weight"
YARN = "model.rope.scaling.kind=yarn model.rope.scaling.factor=4"


def test_a_config_as_transformers_4_writes_it():
    config = config_of(save("qwen3"))
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config |= {"rope_scaling": {"type": scaling.pop("rope_type"), **scaling}, "use_mrope": False}
    del config["layer_types"], config["rms_norm_eps"]
    Path("source/config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    ours = meshmoe.load_model("source").logits(some_tokens())
    assert torch.equal(ours, meshmoe.load_model(save("qwen3", "newer")).logits(some_tokens()))


def load_and_count(job):
    """Build the job's model. Return the number of elements read, and this rank's shards."""
    slices, read = [], TensorFiles.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorFiles, "read", lambda *args: slices.append(read(*args)) or slices[-1])
        shards = build(job, torch.device("cpu")).stepper.model.shards
    parts = [(shard.name, shard.offsets, shard.weight.numpy()) for shard in shards]
    return sum(one.numel() for one in slices), parts


def test_block_scaled_fp8_is_dequantized_and_a_rank_reads_only_its_slices(ranks):
    tensors, dequantized = stored(save("deepseek_v3")), {}
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        scale = torch.rand(-(-rows // 5), -(-columns // 7)) + 0.5
        tensors[name], tensors[f"{name}_scale_inv"] = tensors[name].to(torch.float8_e4m3fn), scale
        dequantized[name] = tensors[name].float() * scale.kron(torch.ones(5, 7))[:rows, :columns]
    store(shutil.copytree("source", "dequantized"), stored("source") | dequantized)
    store("source", tensors | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [5, 7]}
    edit_config("source", quantization_config=quantization, num_nextn_predict_layers=1)
    assert_same_logits("source", "dequantized")

    unsharded = dict(meshmoe.load_model("dequantized").named_parameters())
    for read, parts in ranks(
        4,
        load_and_count,
        job_for(Path("source").absolute(), "parallel=tp2_etp2_fsdp parallel.world_size=4"),
    ):
        # It also reads the routers' bias, and samples the MTP tensor for its fingerprint.
        assert read == sum(part.size for _, _, part in parts) + 8 + 4
        for name, offsets, part in parts:
            index = tuple(slice(at, at + n) for at, n in zip(offsets, part.shape, strict=True))
            assert torch.equal(torch.from_numpy(part), unsharded[name][index]), name


def test_overrides_beat_the_loaded_config_and_reach_the_export_through_init_from():
    save("mixtral")
    # 10000 is also the key's default, and must still count as the user's choice.
    trained("first", "model=pretrained model.path=source model.rope.theta=10000", UNCHANGED)
    shutil.rmtree("source")
    longer = f"{YARN} model.moe.balance_loss_weight=0.05 train.seq_length=128"
    trained("second", "checkpoint.init_from=first", longer, UNCHANGED)
    shutil.rmtree("first")
    rows = trained("second", "checkpoint.init_from=first", longer, UNCHANGED, "train.steps=2")
    config = config_of(exported("second"))
    assert column(rows, "step") == [1, 2] and config["torch_dtype"] == "float32"
    assert (config["rope_theta"], config["router_aux_loss_coef"]) == (10000, 0.05)
    assert (
        config["rope_scaling"].items()
        >= {"factor": 4, "original_max_position_embeddings": 64}.items()
    )
    assert config["max_position_embeddings"] == 256
    assert_same_logits("second", "out")


def test_overrides_from_a_recipe_or_a_mapping_beat_the_loaded_config():
    save("llama")
    Path("mine").mkdir()
    Path("mine/long.yaml").write_text("model: {path: source, norm_eps: 0.5, rope: {scaling: null}}")
    model = compose("--config-dir mine --config-name long").model
    assert (model.norm_eps, model.rope.scaling.kind, model.hidden_size) == (0.5, "none", 32)
    rope = compose("model.path=source model.rope={scaling:{kind:yarn,factor:2}}").model.rope
    assert (rope.theta, rope.scaling.kind, rope.scaling.low_freq_factor) == (100, "yarn", 1)


def test_a_tied_head_may_be_stored_and_may_be_untied():
    tensors = stored(save("llama"))
    trained("run", "model.path=source model.tie_embeddings=false", UNCHANGED)
    assert torch.equal(
        stored(exported("run"))["lm_head.weight"], tensors["model.embed_tokens.weight"]
    )
    store("source", tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert_same_logits("source", "out")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    store("source", tensors)
    assert_same_logits("source", "out")


@pytest.mark.slow
def test_one_process_compares_a_tied_head_and_the_ranks_read_only_their_shards(ranks, monkeypatch):
    tensors = stored(folder := save("llama"))
    store(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    for read, parts in ranks(2, load_and_count, job_for(folder, "parallel.world_size=2")):
        assert read == sum(part.size for _, _, part in parts)

    store(folder, tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    job_for(folder)  # under a launcher each rank checks the job, and leaves this to rank 0
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(UserError, match="differs from the embedding"):
        job_for(folder)


def test_a_new_length_given_with_yarn_is_the_extended_context():
    model = compose(f"model.path={save('mixtral')} model.max_position_embeddings=256", YARN).model
    assert (model.original_context_length, model.max_position_embeddings) == (64, 256)


def test_a_refused_setting_can_be_ignored_by_name():
    edit_config(save("llama"), attention_dropout=0.1)
    assert (
        job_for("source", "model.ignore_settings=[attention_dropout]").config.model.hidden_size
        == 32
    )


def with_tensors(**changes):
    def damage():
        tensors = stored("source") | {
            name.replace("QUERY", QUERY): t for name, t in changes.items()
        }
        store("source", {name: tensor for name, tensor in tensors.items() if tensor is not None})

    return damage


def with_config(**changes):
    return lambda: edit_config("source", **changes)


def head_that_differs_in_its_last_row():
    head = stored(save("llama", vocab_size=2100))["model.embed_tokens.weight"].clone()
    head[-1] += 1
    with_tensors(**{"lm_head.weight": head})()


def lose_a_shard():
    load("source").save_pretrained("sharded", max_shard_size="20KB")
    shutil.rmtree("source")
    min(Path("sharded").rename("source").glob("*.safetensors")).unlink()


BAD = {
    'model_type "gemma".*\n.*llama, qwen2': with_config(model_type="gemma"),
    "LlamaForSequenceClassification": with_config(architectures=["LlamaForSequenceClassification"]),
    "sets mlp_bias to true.*\n.*ignore_settings": with_config(mlp_bias=True),
    "sets attention_dropout to 0.1": with_config(attention_dropout=0.1),
    "sets logit_softcapping to 30": with_config(logit_softcapping=30),
    "sets partial_rotary_factor to 0.5": with_config(partial_rotary_factor=0.5),
    'rope_scaling.rope_type to "longrope"': with_config(rope_scaling={"type": "longrope"}),
    "sets hidden_act": with_config(hidden_act="gelu_new"),
    "sets quantization_config.*gptq": with_config(quantization_config={"quant_method": "gptq"}),
    "does not give hidden_size": with_config(hidden_size=None),
    f"missing: {QUERY}": with_tensors(QUERY=None),
    "not used: stray": with_tensors(stray=torch.ones(1)),
    rf"{QUERY} has the shape \[3, 3\], and should have \[32, 32\]": with_tensors(
        QUERY=torch.ones(3, 3)
    ),
    f"{QUERY} holds I8": with_tensors(QUERY=torch.ones(32, 32, dtype=torch.int8)),
    f"{QUERY} is FP8, and has no": with_tensors(QUERY=torch.ones(32, 32).to(torch.float8_e4m3fn)),
    "differs from the embedding": head_that_differs_in_its_last_row,
    "sets is_causal to false": with_config(is_causal=False),
    "router_jitter_noise.*\n.*model.moe.router.jitter": with_config(router_jitter_noise=0.1),
    r"or model.safetensors.index.json\.$": lambda: Path("source/model.safetensors").unlink(),
    "generation_config.json is not complete": lambda: os.truncate(
        "source/generation_config.json", 9
    ),
    "model.safetensors is truncated": lambda: os.truncate("source/model.safetensors", 9000),
    "00001-of-.* is missing": lose_a_shard,
    "only pytorch_model.bin.\nPickled": lambda: Path("source/model.safetensors").rename(
        "source/pytorch_model.bin"
    ),
    "config.json is not complete, valid JSON": lambda: os.truncate("source/config.json", 50),
    "source has no config.json": lambda: Path("source/config.json").unlink(),
    "has no tokenizer.json": lambda: Path("source/tokenizer.model").touch(),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_loaded_is_named_before_ranks_start(message):
    save("llama")
    BAD[message]()
    with pytest.raises(UserError, match=message) as refusal:
        job_for("source", "" if "tokenizer" in message else "data.tokenizer=bytes")
    assert len(str(refusal.value).splitlines()) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=pretrained", "needs model.path"),
        ("model.path=./gone", "gone is not a folder"),
        ("model.path=source/config.json", "is a file"),
        ("checkpoint.init_from=source", "Use model=pretrained model.path=source"),
        ("model.path=source model.moe.num_experts=4", "add model.upcycle=true"),
        (f"model.path=source {YARN} model.rope.theta=1", "theta above 1"),
        ("model.path=source model.num_layers=1", "not used: model.layers.1"),
    ],
)
def test_overrides_that_do_not_fit_are_refused(overrides, message):
    save("llama")
    with pytest.raises(UserError, match=message):
        trained("run", overrides)
