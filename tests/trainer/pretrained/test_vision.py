"""The vision-language families beside transformers and PEFT, from loading to the export."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

from meshmoe import load_model
from meshmoe.models.attention.mixer import KVCache
from meshmoe.models.families.registry import choose_family
from meshmoe.trainer.display import printable
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.settings import pretrained_config
from meshmoe.trainer.verify.compare import compare
from tests.helpers import CPU, compose
from tests.images import image_corpus, noise
from tests.trainer.checkpoint.helpers import assert_same_tensors, step_folder
from tests.trainer.pretrained.helpers import (
    NO_ROUTER_LOSS,
    TEXT_ONLY,
    UNCHANGED,
    assert_same_logits,
    config_of,
    exported,
    job_for,
    load,
    meshmoe,
    save,
    some_tokens,
    stored,
    trained,
)
from tests.trainer.pretrained.test_peft import LORA, give_distinct_values
from tests.trainer.pretrained.vision_helpers import (
    MODEL_TYPES,
    TOKEN_IDS,
    assert_same_logits_on_images,
    load_multimodal,
    prompt_with_images,
    question,
    save_multimodal,
    transformers_inputs,
    transformers_loss,
    transpose_experts,
)

each_family = pytest.mark.parametrize("model_type", MODEL_TYPES)
HYBRID = (
    "model.token_mixers=[delta_net,attention] model.attention_gate=true "
    "model.norm=zero_centered_rms model.vision.deepstack_layers=[]"
)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return image_corpus(tmp_path_factory.mktemp("vision") / "corpus", rows=32)


@pytest.fixture
def data(corpus):
    return f"data=tokens data.path={corpus} train.seq_length=64"


@each_family
def test_logits_and_greedy_output_match_transformers(model_type, corpus, capsys):
    theirs, ours = save_multimodal(model_type, corpus), load_model("source")
    assert_same_logits_on_images(ours, theirs, "source")

    ids, images, pictures = prompt_with_images("source", (30, 9), (5, 5), chat=True)
    inputs = transformers_inputs("source", ids, pictures)
    out = theirs.generate(
        **inputs,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    answer, cache = out.sequences[:, len(ids) :], KVCache()
    with torch.no_grad():
        logits = [ours.next_token_logits(inputs["input_ids"], cache, images)]
        logits += [ours.next_token_logits(token, cache) for token in answer[:, :-1].split(1, 1)]
    torch.testing.assert_close(logits, list(out.logits), atol=1e-5, rtol=0)

    capsys.readouterr()
    flags = f"--prompt {question(2)} --image 0.png --image 1.png --chat --temperature 0"
    assert meshmoe("generate source --max-new-tokens 8", flags) == 0
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("source")
    assert capsys.readouterr().out == printable(tokenizer.decode(answer[0])) + "\n"


@each_family
def test_the_loss_and_every_gradient_match_transformers(model_type, corpus, data):
    """The gradient is read from one step of SGD, at a rate that makes rounding negligible."""
    model, rate = save_multimodal(model_type, corpus), 2**14
    step = f"train.steps=1 optimizer=sgd optimizer.lr={rate} train.max_grad_norm=null"
    (row,) = trained("run", "model.path=source", data, NO_ROUTER_LOSS, step)
    loss = transformers_loss(model, job_for("source", data))
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-5)
    loss.backward()
    after = load_multimodal(exported("run"))
    for name, weight in model.named_parameters():
        error = (weight - after.get_parameter(name)) / rate - weight.grad
        assert error.norm() <= 1e-4 * weight.grad.norm() and weight.grad.any(), name


@pytest.mark.slow
def test_each_rank_loads_its_shards_of_the_hubs_layout(ranks, corpus, data):
    save_multimodal("qwen3_vl_moe", corpus)
    transpose_experts()
    layout = "parallel=tp2_etp2_fsdp vision_plan.tensor_parallel_size=2 train.steps=1"
    report = ranks(2, compare, job_for(Path("source").absolute(), data, layout), CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.parametrize("transposed", [True, False])
def test_import_then_export_changes_no_bit(transposed, corpus, data, capsys):
    width = 12 if transposed else 16  # which makes gate_up_proj square
    save_multimodal("qwen3_vl_moe", corpus, moe_intermediate_size=width, max_position_embeddings=99)
    if transposed:
        transpose_experts()
    nested = {"image_processor": processor_of("source").to_dict()}
    Path("source/processor_config.json").write_text(json.dumps(nested))
    trained("run", "model.path=source", data, UNCHANGED)
    expected = stored("source")
    Path("source").rename("moved")  # the checkpoint has all that the export needs
    torch.testing.assert_close(stored(exported("run")), expected, rtol=0, atol=0)
    assert ("Only transformers 5" in capsys.readouterr().out) != transposed
    assert config_of("out").items() >= TOKEN_IDS.items()
    assert_same_logits_on_images(load_model("run"), load_multimodal("out"), "out")
    before, after = (processor_of(folder) for folder in ("moved", "out"))
    assert list(after.image_mean) == list(before.image_mean)
    assert after.size.longest_edge == 1024 * 64  # the data's, and not the source's


def processor_of(folder):
    return transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)


@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3_5_moe", HYBRID), ("qwen3_vl_moe", "")]
)
def test_a_model_from_scratch_is_exported_split_and_merged(model_type, settings, data):
    sizes = "model.hidden_size=32 model.init_std=0.1 model.max_position_embeddings=128"
    trained("run", "model=tiny_vl", sizes, settings, data, "train.steps=1")
    config = config_of(exported("run"))
    assert config["model_type"] == model_type and config.items() >= TOKEN_IDS.items()
    ours = load_model("run")
    assert_same_logits_on_images(ours, load_multimodal("out"), "out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template
    if model_type == "qwen3_vl_moe":  # widened from 16, so that it is not square, and transposed
        name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
        assert stored("out")[name].shape[1:] == (32, 48)
        assert meshmoe("checkpoint split run shards --tp 2 --zero 3") == 0
        assert meshmoe("checkpoint merge shards merged") == 0
        assert_same_tensors("merged", step_folder("run", 1))


def test_an_encoder_that_has_seen_no_image_is_left_out(capsys):
    trained("run", "model=tiny_vl model.hidden_size=32 train.steps=1")
    assert_same_logits("run", exported("run"))
    assert "has seen no image" in capsys.readouterr().out


def test_a_text_model_gets_a_new_encoder(corpus, data):
    save("qwen3_moe", vocab_size=264)
    encoder = f"data.tokenizer={corpus} model.vision.num_layers=1 model.vision.patch_size=4"
    with pytest.raises(UserError, match="new vision layers, which LoRA leaves frozen"):
        job_for("source", encoder, data, "lora=all")
    trained("run", "model.path=source", encoder, data, UNCHANGED)
    logits = load_multimodal(exported("run"))(some_tokens()).logits
    torch.testing.assert_close(logits, load("source")(some_tokens()).logits, atol=1e-5, rtol=0)


def test_a_model_that_fits_no_family_is_refused_by_name():
    model = compose("model=tiny_vl model.vocab_size=264 model.qk_norm=none").model
    with pytest.raises(ValueError, match=r"qwen3_vl_moe: model.qk_norm=none \(it has head\)"):
        choose_family(model, None)
    deep = compose("model=tiny_vl model.vocab_size=264", HYBRID.replace("[]", "[0]")).model
    with pytest.raises(ValueError, match=r"qwen3_5_moe: model.vision.deepstack_layers=\[0\]"):
        choose_family(deep, None)


def test_the_text_model_alone_is_exported_with_the_encoder_or_as_qwen3_moe(corpus):
    model = save_multimodal("qwen3_vl_moe", corpus)
    transpose_experts()
    trained("run", "model.path=source", TEXT_ONLY, UNCHANGED)
    torch.testing.assert_close(stored(exported("run")), stored("source"), rtol=0, atol=0)
    assert_same_logits_on_images(load_model("out"), model, "out")
    assert config_of(exported("run", "text", "--trained-only"))["model_type"] == "qwen3_moe"
    logits = load("text")(some_tokens()).logits
    torch.testing.assert_close(logits, model(some_tokens()).logits, atol=1e-5, rtol=0)


def test_a_dense_model_is_upcycled_with_its_encoder(corpus, data):
    model = save_multimodal("qwen3_5", corpus)
    trained("run", "model.path=source model.upcycle=true model.moe.num_experts=4", data, UNCHANGED)
    assert config_of(exported("run"))["model_type"] == "qwen3_5_moe"
    assert_same_logits_on_images(load_model("out"), model, "source")
    load_multimodal("out")


def test_the_encoders_adapters_go_to_peft_and_back(corpus, data):
    save_multimodal("qwen3_vl_moe", corpus)
    transpose_experts()
    lora = LORA, "lora.apply_modules=[vision,layers.{*}]"
    trained("run", "model.path=source", *lora, data, UNCHANGED)
    assert any("vision.merger" in name for name in give_distinct_values(step_folder("run", 1)))
    adapter = exported("run", "adapter", "--adapter")
    theirs = peft.PeftModel.from_pretrained(load_multimodal("source"), adapter).eval()
    assert_same_logits_on_images(load_model("run"), theirs, "source")

    trained("again", "model.path=source lora.path=adapter", *lora[1:], data, UNCHANGED)
    assert_same_logits_on_images(load_model(exported("again")), theirs, "source")


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("vision_config", {"in_channels": 1}, "vision_config.in_channels to 1"),
        ("vision_config", {"out_hidden_size": 8}, "out_hidden_size to 8.*\nIt needs 32"),
        ("vision_config", {"hidden_act": "quick_gelu"}, "vision_config.hidden_act"),
        ("vision_config", {"window_size": 112}, r"ignore_settings=\[vision_config.window_size\]"),
        ("text_config", {"norm_topk_prob": False}, "norm_topk_prob to false"),
        ("text_config", {"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved"),
        ("processor", {"do_rescale": False}, "image processor sets do_rescale to false"),
        ("processor", {"merge_size": 1}, "merge_size to 1.*\nThe encoder in config.json takes 2"),
    ],
)
def test_a_setting_that_we_would_compute_differently_is_refused(section, change, message):
    published = Path(__file__).parents[2] / "models/families/published"
    config = json.loads((published / "Qwen3-VL-30B-A3B-Instruct.json").read_text())
    config["text_config"]["hidden_size"] = config["vision_config"]["out_hidden_size"] = 32
    if section == "processor":
        Path("preprocessor_config.json").write_text(json.dumps(change))
    else:
        config[section] |= change
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        pretrained_config(".")


def test_generate_names_an_image_that_it_cannot_use(corpus, capsys):
    save_multimodal("qwen3_vl_moe", corpus)
    save("llama", "text")
    noise(32, 32).save("good.png")
    Path("cut.png").write_bytes(Path("good.png").read_bytes()[:200])
    Path("film.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(64))
    for arguments, message in {
        "text --image good.png": "--image needs a vision encoder",
        "source --image absent.png": "absent.png does not exist",
        "source --image cut.png": "cut.png is damaged",
        "source --image film.mp4": "video is not supported",
        "source --image https://example.invalid/a.png": "URL",
        "source" + " --image good.png" * 4: "73 tokens, 64 of them for --image.*context is 64",
    }.items():
        assert meshmoe("generate --prompt a", arguments) != 0
        assert re.search(message, capsys.readouterr().err)
    # It stops when the context is full, and shows each image as one token.
    assert meshmoe("generate source --prompt a", "--image good.png " * 3) == 0
    assert capsys.readouterr().out.startswith("<|vision_start|><|image_pad|><|vision_end|>" * 3)
