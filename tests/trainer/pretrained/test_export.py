"""Exports of models that we trained, as transformers loads them, and `meshmoe generate`."""

import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from tests.helpers import ROOT, SMALL, column
from tests.trainer.checkpoint.test_resume import FIXTURE
from tests.trainer.pretrained.helpers import (
    MLA,
    NO_QK_NORM,
    assert_same_logits,
    config_of,
    exported,
    load,
    meshmoe,
    save,
    stored,
    trained,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", "parallel=pp2_tp2_fsdp parallel.expert_parallel_size=2"),
        ("qwen3_moe", "model.moe.dense_every=2 model.moe.top_k=1"),
        ("qwen3", "model.moe.num_experts=0 model.sliding_window=4"),
        ("llama", f"model.moe.num_experts=0 {NO_QK_NORM} model.tie_embeddings=true"),
        ("mixtral", NO_QK_NORM),
        ("qwen2_moe", f"{NO_QK_NORM} model.attention_bias=qkv"),
        ("olmoe", "model.qk_norm=all_heads"),
        ("deepseek_v3", f"{MLA} router=sigmoid"),
        ("deepseek_v3", f"{MLA} router=sigmoid_bias model.moe.num_shared_experts=1"),
    ],
)
def test_a_model_from_scratch_exports_as_the_family_that_fits(family, overrides):
    trained("run", *SMALL, "model.init_std=0.1", overrides)
    assert config_of(exported("run", "out", "--dtype fp32"))["model_type"] == family
    assert_same_logits("run", "out")
    assert_same_logits("out", "out")


def test_a_tokenizer_that_is_not_qwens_survives_an_export_as_qwen2():
    inner, text = tokenizers.ByteLevelBPETokenizer(), "In 2024,\n\n  2024 people"
    inner.train_from_iterator([text] * 4, 280, show_progress=False)
    Path("bpe").mkdir()
    inner.save("bpe/tokenizer.json")
    qwen2 = f"model.moe.num_experts=0 {NO_QK_NORM} model.attention_bias=qkv"
    trained("run", *SMALL, qwen2, "data.tokenizer=bpe model.vocab_size=280 train.steps=1")
    assert config_of(exported("run"))["model_type"] == "qwen2"
    loaded = transformers.AutoTokenizer.from_pretrained("out")
    assert loaded.encode(text) == inner.encode(text).ids


def test_deepseek_v2_is_not_chosen_for_rope_that_is_not_interleaved(capsys):
    settings = "model.latent.interleaved=false model.moe.router.renormalize=false train.steps=1"
    trained("run", *SMALL, MLA, settings)
    assert meshmoe("checkpoint export run out --transformers-only") == 1
    assert "No Hugging Face family computes" in capsys.readouterr().err


@pytest.mark.slow
def test_the_default_dtype_is_the_runs_and_bytes_get_a_tokenizer(capsys):
    trained("run", "train.steps=20 optimizer.lr=0.01")
    assert {tensor.dtype for tensor in stored(exported("run")).values()} == {torch.float32}
    trained("bf16-run", "precision=bf16")
    assert {one.dtype for one in stored(exported("bf16-run", "half")).values()} == {torch.bfloat16}
    assert "model.layers.1.mlp.experts.23.up_proj.weight" in stored("out")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained("out"), "def é\t世(x):\n"
    assert (
        tokenizer.encode(text) == list(text.encode())
        and tokenizer.decode(list(text.encode())) == text
    )

    model = load(exported("run", "fp32", "--dtype float32"))
    capsys.readouterr()
    assert meshmoe("generate run --prompt=def --max-new-tokens 10 --temperature 0") == 0
    ids = model.generate(
        **tokenizer("def", return_tensors="pt"), max_new_tokens=10, do_sample=False
    )
    assert capsys.readouterr().out == tokenizer.decode(ids[0]) + "\n"


@pytest.mark.slow
def test_the_checkpoint_carries_the_tokenizer_and_its_template(capsys):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train(
        [str(ROOT / "LICENSE")], vocab_size=300, special_tokens=["<end>"], show_progress=False
    )
    inner.save("bpe.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="bpe.json", eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(save("qwen3", vocab_size=300))
    transformers.GenerationConfig(do_sample=True, temperature=0.3).save_pretrained("source")
    text = f"data=text data.path={ROOT}/LICENSE data.shuffle=false"
    rows = trained("run", "model=pretrained model.path=source", text)
    ids = torch.tensor(tokenizer.encode((ROOT / "LICENSE").read_text())[:65]).unfold(0, 17, 16)
    assert rows[0]["loss"] == pytest.approx(load("source")(ids, labels=ids).loss.item(), abs=1e-5)
    assert "sample   [" in Path("run/train.log").read_text()

    scratch = trained("scratch", "data.tokenizer=source", text)
    assert (
        config_of(exported("scratch", "scratch-out")).items()
        >= {"vocab_size": 300, "eos_token_id": 0}.items()
    )
    assert column(scratch, "step") == [1, 2, 3]
    shutil.rmtree("source")
    assert (
        meshmoe("checkpoint split run parts --zero 2") == meshmoe("checkpoint merge parts one") == 0
    )
    trained("next", "checkpoint.init_from=one", text)
    again = transformers.AutoTokenizer.from_pretrained(exported("next"))
    chat = [{"role": "user", "content": "the License"}]
    assert again.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
    assert load("out").generation_config.temperature == 0.3
    capsys.readouterr()
    assert meshmoe("generate next --prompt=License") == 0
    assert capsys.readouterr().out.startswith("License")


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (
            "router=sigmoid_bias model.qk_norm=none model.attention_bias=all",
            "glm4_moe: model.attention_bias=all (it has qkv)",
        ),
        ("model.moe.gated=false", "qwen3_moe: model.moe.gated=false"),
        ("model.moe.num_shared_experts=1", "qwen3_moe: model.moe.num_shared_experts=1 (it has 0)"),
    ],
)
def test_where_no_family_fits_the_settings_are_named(capsys, overrides, named):
    trained("run", *SMALL, overrides)
    assert meshmoe("checkpoint export run out") == 1
    assert named in capsys.readouterr().err and not Path("out").exists()


def test_an_export_overwrites_nothing(capsys):
    trained("run", *SMALL)
    Path("out").mkdir()
    Path("out/mine").touch()
    assert meshmoe("checkpoint export run out") == 1 and "already exists" in capsys.readouterr().err


def test_a_format_1_checkpoint_generates(capsys):
    assert (
        meshmoe(
            "generate", next(FIXTURE.rglob("state.json")).parent, "--prompt=7 --max-new-tokens 3"
        )
        == 0
    )
    assert capsys.readouterr().out.startswith("7")
