"""Helpers that write inputs and tokenizers, run `meshmoe prepare`, and read its output."""

import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from meshmoe.trainer.cli.prepare import main
from meshmoe.trainer.data.prepared import open_prepared
from tests.helpers import ROOT

END = 255
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def prepare(*arguments, out="out", tokenizer="bytes"):
    """Run the command, and return the ids of each document that it wrote."""
    assert main([*map(str, arguments), "--tokenizer", str(tokenizer), "--out", str(out)]) == 0
    return documents(out)


def documents(folder):
    tokens = open_prepared("test", Path(folder))
    edges = [*tokens.starts(0, len(tokens)).tolist(), len(tokens)]
    return [tokens.ids(a, b).tolist() for a, b in itertools.pairwise(edges)]


def contents(folder):
    """Return the bytes of every file under a folder, hidden or not, by name."""
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def task(number, total, *arguments, out="out", tokenizer="bytes"):
    """Run one task of several."""
    flags = f"--task={number}", f"--tasks={total}", f"--tokenizer={tokenizer}", f"--out={out}"
    assert main([*map(str, arguments), *flags]) == 0


def as_bytes(texts):
    """Return the documents that the byte tokenizer makes of these texts."""
    return [[*text.encode(), END] for text in texts]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def make_tokenizer(folder, template=CHATML, size=400):
    """A small byte-level BPE, as a model's folder holds one."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(ROOT / "LICENSE")], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    Path(folder).mkdir()
    tokenizer.save(f"{folder}/tokenizer.json")
    settings = {"eos_token": "<|endoftext|>", "chat_template": template}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def chat(*texts):
    """Return messages that alternate between the user and the assistant."""
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
