"""Multimodal wrappers, MXFP4 weights, and the tensors that an export carries over untrained."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import meshmoe as api
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.verify.compare import compare
from tests.helpers import CPU
from tests.trainer.pretrained.helpers import (
    TEXT_ONLY,
    UNCHANGED,
    assert_same_logits,
    config_of,
    edit_config,
    exported,
    job_for,
    load,
    meshmoe,
    randomised,
    save,
    small_hf_config,
    some_tokens,
    store,
    stored,
    trained,
)

MROPE = {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
VISION = {
    "qwen3_5_moe": {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    "gemma4": {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
}


def save_multimodal(model_type):
    text = small_hf_config(f"{model_type}_text").to_dict()
    if model_type == "gemma4":
        text["use_bidirectional_attention"] = "vision"
    else:
        text["rope_parameters"] |= MROPE
    vision = VISION[model_type] | {"hidden_size": 16, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained("source")
    Path("source/preprocessor_config.json").write_text("{}")
    return model


@pytest.mark.parametrize("model_type", VISION)
def test_a_multimodal_model_trains_as_its_text_model_and_is_exported_whole(model_type, capsys):
    model, tokens = save_multimodal(model_type), some_tokens()
    expected = model(tokens).logits
    torch.testing.assert_close(api.load_model("source").logits(tokens), expected, atol=1e-5, rtol=0)
    trained("run", "model.path=source", TEXT_ONLY, UNCHANGED)
    assert "an export carries the encoders over" in capsys.readouterr().out

    torch.testing.assert_close(stored(exported("run")), stored("source"), rtol=0, atol=0)
    again = transformers.AutoModelForImageTextToText.from_pretrained("out")
    assert torch.equal(again(tokens).logits, expected)
    for key in ("rope_parameters", "use_bidirectional_attention"):
        before, after = (getattr(one.config.text_config, key, None) for one in (model, again))
        assert before == after
    assert Path("out/preprocessor_config.json").exists()

    text_only = exported("run", "text", "--trained-only")
    assert config_of(text_only)["model_type"] == f"{model_type}_text"
    torch.testing.assert_close(load(text_only)(tokens).logits, expected, atol=1e-5, rtol=0)


def test_an_export_keeps_the_stacked_experts_of_the_hubs_qwen3_5():
    store("source", save_multimodal("qwen3_5_moe").state_dict())
    assert any(name.endswith("experts.gate_up_proj") for name in stored("source"))
    trained("run", "model.path=source", UNCHANGED)
    torch.testing.assert_close(stored(exported("run")), stored("source"), rtol=0, atol=0)


def test_a_moved_or_changed_source_is_named(capsys):
    mtp = {"mtp.layers.0.eh_proj.weight": torch.randn(32, 64).bfloat16()}
    store("source", stored(save("nemotron_h", num_nextn_predict_layers=1)) | mtp)
    trained("run", "model.path=source", UNCHANGED)
    shutil.move("source", "moved")
    store(shutil.copytree("moved", "other"), stored("moved") | {n: t + 1 for n, t in mtp.items()})
    for flags, cause in (("", "is not a folder"), ("--source other", "no longer has the same")):
        assert meshmoe("checkpoint export run out", flags) == 1
        error = capsys.readouterr().err
        assert cause in error and "--trained-only" in error and not Path("out").exists()

    out = exported("run", "out", "--source moved")
    torch.testing.assert_close(stored(out), stored("moved"), rtol=0, atol=0)
    assert config_of(out)["num_nextn_predict_layers"] == 1
    assert (
        stored(exported("run", "less", "--trained-only")).keys() == stored(out).keys() - mtp.keys()
    )


def save_mxfp4():
    """Save gpt-oss with random MXFP4 experts, and also as transformers dequantises them."""
    tensors = stored(save("gpt_oss", hidden_size=64, intermediate_size=96))
    packed, floats = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    store(shutil.copytree("source", "floats"), floats)
    store("source", packed)
    edit_config("source", quantization_config={"quant_method": "mxfp4"})
    return packed


def test_mxfp4_experts_are_read_and_exported_exactly(ranks):
    save_mxfp4()
    assert_same_logits("source", "floats")
    # Half of the width ends inside a block of 32.
    job = job_for(Path("source").absolute(), "parallel=tp2_etp2_fsdp")
    report = ranks(2, compare, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())
    trained("run", "model.path=source", UNCHANGED)
    torch.testing.assert_close(stored(exported("run")), stored("floats"), rtol=0, atol=0)
    assert "quantization_config" not in config_of("out")


def test_mxfp4_without_its_scales_is_refused():
    packed = save_mxfp4()
    store("source", {name: one for name, one in packed.items() if not name.endswith("_scales")})
    with pytest.raises(UserError, match=r"_blocks in .* is not MXFP4"):
        api.load_model("source")
