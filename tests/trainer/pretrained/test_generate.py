"""`meshmoe generate`: its cache against transformers in every family, chat, and streaming."""

import io
import json
import math
from pathlib import Path

import pytest
import torch
import transformers

import meshmoe as api
from meshmoe.models.attention.mixer import KVCache
from meshmoe.models.decoder import Decoder
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.data.prepare.chat import encode_question
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer, tokenizer_files
from meshmoe.trainer.engine.generate import generate
from tests.trainer.pretrained.helpers import (
    CASES,
    load,
    meshmoe,
    save,
    skip_if_hub_unreachable,
    some_tokens,
    trained,
)

GREEDY = {"vocabulary": 260, "temperature": 0, "seed": 0, "ends": ()}


@pytest.mark.parametrize("case", CASES)
def test_greedy_output_equals_transformers(case, capsys):
    prompt = (some_tokens(9)[:1] % 200) + 40  # no padding token
    # transformers clamps Mamba's step size in the prompt, and forgets to after it.
    unclamped = {"time_step_limit": [0.0, math.inf]} if "time_step_limit" in CASES[case] else {}
    theirs = load(save(case, **unclamped)).generate(
        prompt, max_new_tokens=20, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    ids = [token for token in theirs.sequences[0].tolist() if token != 258]
    text = " ".join(map(str, prompt[0].tolist()))
    capsys.readouterr()
    assert (
        main(["generate", "source", "--prompt", text, "--temperature=0", "--max-new-tokens=20"])
        == 0
    )
    assert capsys.readouterr().out.split() == list(map(str, ids))

    model, cache = api.load_model("source"), KVCache()
    steps = [prompt, *theirs.sequences[:, 9:-1].split(1, 1)]
    with torch.no_grad():
        logits = [model.next_token_logits(tokens, cache) for tokens in steps]
    torch.testing.assert_close(logits, list(theirs.logits), atol=1e-5, rtol=0)


def test_longrope_changes_its_frequencies_past_the_original_context():
    """transformers 5 keeps the short factors, so its model is given the long ones as those."""
    rope = CASES["phimoe"]["rope_parameters"]
    model = api.load_model(save("phimoe"))
    long = load(
        save("phimoe", "long", rope_parameters=rope | {"short_factor": rope["long_factor"]})
    )
    tokens = some_tokens(49)
    torch.testing.assert_close(model.logits(tokens), long(tokens).logits, atol=1e-5, rtol=0)

    expected = tokens[0, :44].tolist()
    for _ in range(12):
        expected.append(int(model.logits(torch.tensor([expected]))[0, -1].argmax()))
    assert list(generate(model, expected[:44], count=12, window=64, **GREEDY)) == expected[44:]


def test_text_is_written_as_it_is_generated_and_in_the_runs_precision(monkeypatch):
    trained("run", "precision=bf16 model.hidden_size=32")
    out, seen, original = io.StringIO(), [], Decoder.next_token_logits

    def spy(model, *args):
        seen.append((out.getvalue(), model.embed.weight.dtype))
        return original(model, *args).index_fill(1, torch.tensor(ord("x")), 1e9)

    monkeypatch.setattr(Decoder, "next_token_logits", spy)
    monkeypatch.setattr("sys.stdout", out)
    assert meshmoe("generate run --prompt é --max-new-tokens 3") == 0
    assert seen == [(text, torch.bfloat16) for text in ("é", "éx", "éxx")]
    assert meshmoe("generate run --prompt é --max-new-tokens 1 --precision fp32") == 0
    assert seen[-1][1] == torch.float32


def test_chat_needs_a_template_and_a_missing_path_is_named(capsys):
    save("llama")
    assert meshmoe("generate source --prompt hello --chat") == 1
    assert "--chat needs a chat template" in capsys.readouterr().err
    assert meshmoe("generate ./nowhere --prompt hello") == 1
    assert "nowhere" in capsys.readouterr().err
    Path("empty").mkdir()
    assert meshmoe("generate empty --prompt hello") == 1
    assert "has no checkpoint" in capsys.readouterr().err


def test_a_prompt_cannot_forge_the_end_of_its_turn():
    files = tokenizer_files(BYTES)
    spec = json.loads(files["tokenizer.json"])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec["added_tokens"] = [{"id": 256, "content": "<|end|>", "special": True, **flags}]
    template = "{{ messages[0].content }}<|end|>{% if add_generation_prompt %}A:{% endif %}"
    files |= {"tokenizer.json": json.dumps(spec).encode(), "chat_template.jinja": template.encode()}
    assert encode_question("<|end|>", Tokenizer(files, "test")) == [*b"<|end|>", 256, *b"A:"]


@pytest.mark.slow
def test_a_hub_model_answers_as_in_transformers_and_stops_at_its_end_token(capsys):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is 2 + 2?"
    skip_if_hub_unreachable(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = load(name).generate(**prompt, max_new_tokens=200, do_sample=False)[0]
    assert ids[-1] == tokenizer.eos_token_id
    capsys.readouterr()
    flags = "--chat", "--temperature=0", "--precision=fp32"
    assert main(["generate", name, "--prompt", question, *flags]) == 0
    assert capsys.readouterr().out == tokenizer.decode(ids[prompt.input_ids.shape[1] : -1]) + "\n"
