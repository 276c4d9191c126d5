"""A row is read in full, or refused. Nothing is lost, and nothing that is held out is read."""

import json
import time
from pathlib import Path

import pytest

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.errors import UserError
from tests.helpers import small_config
from tests.trainer.data.prepare.helpers import (
    CHATML,
    as_bytes,
    chat,
    make_tokenizer,
    prepare,
    write_rows,
)
from tests.trainer.data.prepare.test_chat import labelled_runs
from tests.trainer.data.prepare.test_files import parquet

ASKED = "Sort these.\n\npear fig"
INSTRUCTIONS = {
    "alpaca": {"instruction": "Sort these.", "input": "pear fig", "output": "fig pear"},
    "dolly": {
        "instruction": "Sort these.",
        "context": "pear fig",
        "response": "fig pear",
        "n": "x",
    },
    "a prompt": {"prompt": "Sort these.", "input": "pear fig", "completion": "fig pear"},
    "no input": {"Instruction": ASKED, "Input": "", "Output": "fig pear"},
    "with its text": {
        "instruction": ASKED,
        "output": "fig pear",
        "text": f"Do as it says. {ASKED} fig pear",
    },
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("row", INSTRUCTIONS.values(), ids=INSTRUCTIONS)
def test_an_instruction_row_becomes_a_conversation(row, suffix):
    tokenizer = make_tokenizer("bpe")
    write_rows("in.jsonl", [row] * 2)
    Path("in.parquet").write_bytes(parquet([row] * 2))
    ids, _ = prepare(f"in.{suffix}", tokenizer="bpe")
    assert tokenizer.decode(ids) == f"user\n{ASKED}\nassistant\nfig pear\n"
    assert labelled_runs(tokenizer) == ["fig pear<|im_end|>"] * 2


PROSE = "It rained all day in the valley."
PREFERENCE = {"prompt": "Hi", "chosen": chat("Hi", "Yes?"), "rejected": chat("Hi", "No.")}
LOSSY = {
    "preference rows: the 'label'": [{"prompt": "Hi", "completion": "No", "label": False}],
    "line 1 has prose in 'summary'": [{"text": PROSE, "summary": "A wet day indeed."}],
    "line 41 has prose in 'note'": [{"text": "a", "note": ""}] * 40
    + [{"text": "a", "note": PROSE}],
    "prose in 'meta'": [
        {"text": PROSE, "meta": {"abstract": "今日は一日中谷間で雨が降っていました"}}
    ],
    "prose in 'answer'": [{"text": "Capital of France?", "answer": "Paris"}],
    "prose in 'snippet'": [{"prompt": "Why?", "completion": "So.", "snippet": "x=3\ny=4"}],
    "'label' of line 41": [{"messages": chat("a", "b"), "label": n} for n in [1] * 40 + [0]],
    "all of the 'thought'": [
        {"messages": [{"role": "assistant", "content": "a", "thought": PROSE}]}
    ],
    "does not write `documents`": [{"messages": chat("a", "b"), "documents": [{"text": PROSE}]}],
    "it is not clear": [{"problem": PROSE, "answer": 4}],
    "two different system prompts": [
        {"system": "a", "messages": [{"role": "system", "content": "b"}]}
    ],
    '"weight": 0.5': [{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}],
}


@pytest.mark.parametrize("message", LOSSY)
def test_a_guess_that_would_lose_something_is_refused(message):
    make_tokenizer("bpe")
    with pytest.raises(UserError, match=message):
        prepare(write_rows("in.jsonl", LOSSY[message] * 2), tokenizer="bpe")


def test_named_fields_are_read_alone_and_metadata_is_no_prose():
    tokenizer = make_tokenizer("bpe")
    write_rows("a.jsonl", [PREFERENCE])
    (ids,) = prepare("a.jsonl", "--field=prompt,chosen", tokenizer="bpe")
    assert tokenizer.decode(ids) == "user\nHi\nassistant\nYes?\n"
    row = {
        "text": PROSE,
        "url": "https://a.example/b-c-d-e",
        "at": "2024-01-01 10:00",
        "set": "Web Crawl",
    }
    assert prepare(write_rows("b.jsonl", [row]), out="b") == as_bytes([PROSE])


@pytest.mark.parametrize(
    "table",
    [
        "good movie,positive\nit was too long for me,negative\nwho made this one,neutral\n",
        "Hello\nWhere are you going\nTo the old mill\n",
        "Alice,NA,Hello there\nBob,31,How are you\nEve,22,Not too bad\n",
        "great\tfive\nnot my kind of thing\ttwo\n",
    ],
)
def test_a_first_row_that_may_be_data_is_not_taken_for_a_header(table):
    Path("in.csv").write_text(table)
    with pytest.raises(UserError, match="line 1 may be a header, a title or data"):
        prepare("in.csv")


@pytest.mark.parametrize("header", ["review,sentiment", "Our survey\n\nopinion,stars"])
def test_a_header_that_shows_itself_is_found(header):
    last = "4" if "stars" in header else "good"
    Path("in.csv").write_text(f"{header}\nit was too long,{last}\nwho made this one,{last}\n")
    assert prepare("in.csv") == as_bytes(["it was too long", "who made this one"])


FOLDERS = [
    (["train.txt"], ["validation.txt", "test.txt"]),
    (["wiki.train.raw"], ["wiki.valid.raw", "wiki.test.raw"]),
    (["train/a.txt", "train/b.txt"], ["dev/a.txt", "Test/a.txt"]),
    (["corpus.txt", "contest.txt", "driving test.txt"], ["test-00000-of-00001.txt"]),
    (["myTrain.md", "Training Day.txt", "Dev Patel.txt"], ["myTest.md", "test/train_times.txt"]),
    (["corpus.txt"], ["val2017.txt", "corpus.dev", "corpus_held-out.txt"]),
    (["blood-test.txt", *(f"{n}.txt" for n in range(20))], []),
    (["train.py", "test_io.py", "eval.py", "tests/notes.txt"], []),
]


@pytest.mark.slow
@pytest.mark.parametrize(("trained", "held_out"), FOLDERS)
def test_files_that_are_named_for_evaluation_are_not_trained_on(trained, held_out, capsys):
    for name in (*trained, *held_out):
        Path("latest test", name).parent.mkdir(parents=True, exist_ok=True)
        Path("latest test", name).write_text(f"{name}\n" * 60)
    Path("in").symlink_to("latest test")
    wanted = [f"{name}\n" * 60 for name in sorted(trained)]
    for out, pattern in enumerate(["latest test", "in/**/*.*"]):
        assert prepare(pattern, out=str(out)) == as_bytes(wanted)
    assert ("named for evaluation" in capsys.readouterr().out) == bool(held_out)
    sets = [f"eval.sets.a=in/{name}" for name in held_out[:1]]
    tokens = (
        open_corpus(small_config("data=text data.path=in", *sets))
        .train.sources[SINGLE_SOURCE]
        .tokens
    )
    assert bytes(tokens.ids(0, len(tokens)).tolist()).decode() == "".join(wanted)


def test_they_are_read_when_named():
    Path("in").mkdir()
    for name in ("test-1", "test-2", "val"):
        Path(f"in/{name}.txt").write_text(f"{name}\n")
    with pytest.raises(UserError, match="only files that are named for evaluation"):
        prepare("in")
    assert prepare("in/val.txt", "in/test-*") == as_bytes(["val\n", "test-1\n", "test-2\n"])
    Path("in/web-dev.txt").write_text("a")
    with pytest.raises(UserError, match=r"web-dev\.txt may be a split for evaluation, or a doc"):
        prepare("in", out="unclear")


BURN = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
TOO_MUCH = {
    "limit is 4,096": (CHATML, json.dumps({"messages": chat(*"ab" * 3000)})),
    "too deep": (
        CHATML,
        '{"prompt": 1, "completion": 2, "tools": ' + "[" * 9000 + "]" * 9000 + "}",
    ),
    "takes over 3 s": (BURN + CHATML, json.dumps({"messages": chat("a", "b")})),
    "too large": ("{{ 'a' * 10**10 }}" + CHATML, json.dumps({"messages": chat("a", "b")})),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", TOO_MUCH)
def test_input_past_a_limit_is_refused_quickly(message):
    template, row = TOO_MUCH[message]
    make_tokenizer("bpe", template)
    Path("in.jsonl").write_text(f"{row}\n")
    started = time.process_time()
    with pytest.raises(UserError, match=message):
        prepare("in.jsonl", tokenizer="bpe")
    assert time.process_time() - started < 5
