"""Trained weights get defaults that suit them, and the export is what was trained."""

import base64
import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

import meshmoe
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.errors import UserError
from tests.helpers import column, compose, shell
from tests.trainer.checkpoint.helpers import step_folder, tensors
from tests.trainer.data.prepare.helpers import CHATML, chat, make_tokenizer, prepare, write_rows
from tests.trainer.pretrained.helpers import (
    UNCHANGED,
    config_of,
    edit_config,
    exported,
    load,
    random_model,
    save,
    some_tokens,
    stored,
    trained,
)


def test_a_pretrained_model_gets_fine_tuning_defaults():
    save("llama", max_position_embeddings=4096)
    config = compose("model=pretrained model.path=source train.steps=12")
    assert (config.optimizer.lr, config.schedule.warmup_steps) == (2e-5, 2)
    assert (config.train.seq_length, config.train.global_batch_size) == (512, 8)
    assert compose("model.path=source train.epochs=3").schedule.warmup_steps == 100
    given = "optimizer.lr=0.003 schedule.warmup_steps=10 train.seq_length=128"
    config = compose("model.path=source", given)
    assert (config.optimizer.lr, config.schedule.warmup_steps) == (0.003, 10)
    assert (config.train.seq_length, config.train.global_batch_size) == (128, 24)
    Path("short.txt").write_text("ab" * 3000)  # its held-out end is 300 bytes
    assert compose("model.path=source data=text data.path=short.txt").train.seq_length == 256
    edit_config("source", max_position_embeddings=64)
    assert compose("model.path=source").train.seq_length == 64


def test_init_from_starts_at_a_tenth_of_the_rate_that_trained_the_weights():
    trained("first", "optimizer.lr=0.004 model.hidden_size=16")
    config = compose("checkpoint.init_from=first")
    assert (config.optimizer.lr, config.train.seq_length) == (0.0004, 16)
    trained("second", "checkpoint.init_from=first")
    assert compose("checkpoint.init_from=second").optimizer.lr == 0.0004


@pytest.mark.slow
@pytest.mark.parametrize("name", ["olmoe_1b_7b", "mixtral_8x7b", "qwen3_30b_a3b", "deepseek_v3"])
def test_each_public_preset_has_a_learning_rate_that_can_be_overridden(name):
    assert 2e-4 <= compose(f"model={name}").optimizer.lr <= 4e-4
    assert compose(f"model={name} optimizer.lr=0.003").optimizer.lr == 0.003
    assert compose(f"model={name} model.base_lr=1e-5").optimizer.lr == 1e-5


def test_a_model_with_no_tokenizer_is_not_fed_bytes_unasked():
    save("llama", vocab_size=2000)
    with pytest.raises(UserError, match="has no tokenizer"):
        compose("model.path=source")
    assert compose("model.path=source data.tokenizer=bytes").model.vocab_size == 2000


@pytest.mark.parametrize("asked", [False, True])
def test_the_routers_gradient_matches_transformers(asked):
    """With one sequence and one MoE layer, transformers' pooling over both changes nothing."""
    save("qwen3_moe", router_aux_loss_coef=0.5, output_router_logits=asked)
    ids = some_tokens(17)[:1]
    Path("ids.bin").write_bytes(ids.numpy().astype("<u2").tobytes())
    one_step = "train.steps=1 train.global_batch_size=1 train.max_grad_norm=null optimizer=sgd"
    data = "data=tokens data.path=ids.bin data.eval_fraction=0"
    trained("run", "model.path=source optimizer.lr=1", one_step, data)
    theirs = load("source")
    theirs(ids[:, :-1], labels=ids[:, :-1], shift_labels=ids[:, 1:].contiguous()).loss.backward()
    router = theirs.model.layers[1].mlp.gate.weight
    ours = router.detach() - tensors(step_folder("run", 1))["model/layers.1.moe.router.weight"]
    assert (ours - router.grad).norm() < 1e-4 * router.grad.norm()
    config = config_of(exported("run"))
    assert (config["router_aux_loss_coef"], config["output_router_logits"]) == (0.5, asked)


def test_the_balance_weight_follows_depth_as_transformers_mean_over_layers_does():
    save("mixtral", num_hidden_layers=12, router_aux_loss_coef=0.03, output_router_logits=True)
    assert compose("model.path=source").model.moe.balance_weight == pytest.approx(0.03 * 2 / 12)


KIMI_YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 1.0, "beta_slow": 1.0}


@pytest.mark.parametrize(
    ("case", "changes", "keys"),
    [
        ("qwen3_moe", {}, {"use_qk_norm": True, "qkv_bias": False}),
        (
            "deepseek_v3",
            {"rope_parameters": KIMI_YARN | {"rope_theta": 500.0}},
            {"model_type": "kimi_k2"},
        ),
    ],
)
def test_the_configs_of_qwen3_coder_and_kimi_k2_load(case, changes, keys):
    theirs = load(save(case, **changes))
    edit_config("source", **keys)
    ours = meshmoe.load_model("source").logits(some_tokens())
    torch.testing.assert_close(ours, theirs(some_tokens()).logits, rtol=0, atol=1e-5)


def with_tokenizer(rows, **changes):
    """Save a model with a tokenizer of 402 tokens, whose chat template is not plain ChatML."""
    tokenizer = make_tokenizer("source", CHATML.replace("m.role", "'old'"))
    random_model("qwen2", vocab_size=rows, eos_token_id=0, **changes).save_pretrained("source")
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "tied", "more"),
    [(402, False, "parallel=tp2_fsdp"), (402, True, ""), (403, False, ""), (448, False, "")],
)
def test_added_tokens_start_at_the_mean_and_reach_the_export(rows, tied, more):
    with_tokenizer(rows, tie_word_embeddings=tied, num_key_value_heads=2)
    larger = transformers.PreTrainedTokenizerFast.from_pretrained("source")
    larger.add_tokens(["<a>", "<b>", "<c>"])
    larger.save_pretrained("larger")
    prepare(write_rows("in.jsonl", [{"text": "<a> and <c>"}] * 50), tokenizer="larger", out="data")
    trained("plain", "model.path=source", UNCHANGED)
    for run, start in (("run", "model.path=source"), ("branch", "checkpoint.init_from=plain")):
        trained(run, start, "data=tokens data.path=data", UNCHANGED, more)
        before, after = stored("source"), stored(exported(run, f"{run}-out"))
        for name in ["model.embed_tokens.weight", *([] if tied else ["lm_head.weight"])]:
            assert len(after[name]) == max(rows, 405)
            assert torch.equal(after[name][:402], before[name][:402])
            assert torch.equal(after[name][405:], before[name][405:])
            torch.testing.assert_close(
                after[name][402:405], before[name][:402].mean(0).expand(3, -1)
            )
        assert load(f"{run}-out").config.vocab_size == max(rows, 405)
        assert transformers.AutoTokenizer.from_pretrained(f"{run}-out").encode("<c>") == [404]
        rows_logged = trained(run, start, "data=tokens data.path=data optimizer.lr=0 train.steps=2")
        assert column(rows_logged, "step") == [1, 2]


def test_a_base_model_that_is_tuned_on_chats_stops_and_has_one_template(capsys):
    with_tokenizer(402)
    Path("new.jinja").write_text(CHATML)
    write_rows("in.jsonl", [{"messages": chat("a", "b")}] * 40)
    prepare("in.jsonl", "--chat-template=new.jinja", tokenizer="source", out="data")
    settings = "data=tokens data.path=data train.seq_length=32 train.steps=40 optimizer.lr=0.01"
    trained("first", "model.path=source", settings)
    trained("run", "checkpoint.init_from=first", UNCHANGED)  # on text, which teaches no stop
    out = exported("run")
    assert config_of(out)["eos_token_id"] == [0, 2]
    assert "chat_template" not in json.loads((out / "tokenizer_config.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        chat("a"), add_generation_prompt=True, return_tensors="pt"
    )
    ids = load(out).generate(**prompt, max_new_tokens=20, do_sample=False)[0]
    conversation = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>"
    assert tokenizer.decode(ids) == conversation
    capsys.readouterr()
    assert main(["generate", "run", "--temperature=0", f"--prompt={conversation[:-11]}"]) == 0
    assert capsys.readouterr().out.removesuffix("\n") in (conversation, conversation[:-10])


def test_a_short_fine_tune_in_fp32_survives_the_export_of_a_bf16_model():
    random_model("llama").to(torch.bfloat16).save_pretrained("source")
    trained("run", "model.path=source")
    name = "model.layers.0.mlp.up_proj.weight"
    ours = tensors(step_folder("run", 3))["model/layers.0.ffn.up_proj.weight"]
    assert torch.equal(stored(exported("run"))[name], ours) and ours.dtype == torch.float32
    assert (ours != stored("source")[name]).float().mean() > 0.9


TIKTOKEN_CLASS = r"""
import tiktoken, tiktoken.load, transformers
class TikTokenTokenizer(transformers.PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    def __init__(self, vocab_file, **settings):
        ranks = tiktoken.load.load_tiktoken_bpe(vocab_file)
        pattern = r"[\p{Han}]+| ?[\p{L}&&[^\p{Han}]]+|\p{N}{1,3}|\s+|."
        special = {"[EOS]": len(ranks)}
        self.model = tiktoken.Encoding("custom", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        super().__init__(**settings)
    def get_vocab(self):
        return {"[EOS]": self.model.n_vocab - 1}
    vocab_size = property(lambda self: self.model.n_vocab)
"""  # noqa: E501


@pytest.mark.slow
def test_a_tiktoken_folder_is_refused_with_a_command_that_converts_it(monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    vocabulary = [*(bytes([n]) for n in range(256)), b"th", b"the", b" the"]
    Path("my kimi").mkdir()
    lines = (f"{base64.b64encode(token).decode()} {n}\n" for n, token in enumerate(vocabulary))
    Path("my kimi/tiktoken.model").write_text("".join(lines))
    Path("my kimi/custom.py").write_text(TIKTOKEN_CLASS)
    settings = {
        "auto_map": {"AutoTokenizer": ["custom.TikTokenTokenizer", None]},
        "eos_token": "[EOS]",
    }
    Path("my kimi/tokenizer_config.json").write_text(json.dumps(settings))
    write_rows("in.jsonl", [{"text": "the the 世"}])
    with pytest.raises(UserError, match="It is a tiktoken tokenizer") as refusal:
        prepare("in.jsonl", tokenizer="my kimi")
    (command,) = re.findall(r"python (-c .*)", str(refusal.value))
    result = shell("sh", "-c", f"{sys.executable} {command}")
    assert result.returncode == 0, result.stderr[-900:]
    assert prepare("in.jsonl", tokenizer="my kimi") == [[257, 258, *" 世".encode(), 259]]
