"""Preference rows, in the forms that public data sets have."""

import json
from pathlib import Path

import pytest

from meshmoe.trainer.data.prepared import open_prepared
from meshmoe.trainer.errors import UserError
from tests.helpers import PAIRS_FOLDER
from tests.trainer.data.prepare.helpers import chat, make_tokenizer, prepare, write_rows
from tests.trainer.data.prepare.test_chat import labelled_runs

FORMS = {
    "text": {"prompt": "Hi", "chosen": "Yes?", "rejected": "No."},
    "whole": {"prompt": "Hi", "chosen": chat("Hi", "Yes?"), "rejected": chat("Hi", "No.")},
    "no prompt": {"Chosen": chat("Hi", "Yes?"), "Rejected": chat("Hi", "No."), "score": 3},
    "answers": {
        "prompt": chat("Hi"),
        "chosen": chat("Hi", "Yes?")[1:],
        "rejected": chat("Hi", "No.")[1:],
    },
    "responses": {"question": "Hi", "chosen_response": "Yes?", "rejected_response": "No."},
    "cells": {"chosen": json.dumps(chat("Hi", "Yes?")), "rejected": json.dumps(chat("Hi", "No."))},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_pair(form):
    tokenizer = make_tokenizer("bpe")
    documents = prepare(write_rows("in.jsonl", [FORMS[form]]), tokenizer="bpe")
    expected = [f"user\nHi\nassistant\n{answer}\n" for answer in ("Yes?", "No.")]
    assert list(map(tokenizer.decode, documents)) == expected
    assert labelled_runs(tokenizer) == ["Yes?<|im_end|>", "No.<|im_end|>"]


def test_shared_turns_are_the_prompt_and_a_tie_is_counted(capsys):
    tokenizer = make_tokenizer("bpe")
    pair = {"chosen": chat("a", "b", "c", "good"), "rejected": chat("a", "b", "c", "bad")}
    tie = dict.fromkeys(pair, chat("a", "b"))
    prepare(write_rows("in.jsonl", [tie, pair]), tokenizer="bpe")
    assert labelled_runs(tokenizer) == ["good<|im_end|>", "bad<|im_end|>"]
    assert "1 of the empty rows have the same chosen and rejected" in capsys.readouterr().out


def test_three_named_columns_of_a_table_are_a_pair():
    tokenizer = make_tokenizer("bpe")
    Path("in.csv").write_text("Bad;Ask;Good\nNo.;Hi;Yes?\n")
    prepare("in.csv", "--field=ask,good,bad", tokenizer="bpe")
    assert labelled_runs(tokenizer) == ["Yes?<|im_end|>", "No.<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "Yes?", "rejected": "No."}, "has text in 'chosen' and no prompt"),
        ({"chosen": chat("Hi", "a"), "rejected": chat("Ho", "b")}, "do not part at an answer"),
        ({"chosen": chat("Hi", "a"), "rejected": chat("Hi")}, "line 1"),
    ],
)
def test_a_row_that_is_no_pair_is_named(row, message):
    make_tokenizer("bpe")
    with pytest.raises(UserError, match=message):
        prepare(write_rows("in.jsonl", [row]), tokenizer="bpe")


def test_format_3_is_still_read():
    """Never write these files again: every version must read them as they are."""
    tokens = open_prepared("test", PAIRS_FOLDER)
    starts = tokens.starts(0, len(tokens)).tolist()
    ids, labelled = tokens.ids(0, starts[2]), tokens.loss_mask(0, starts[2])
    assert tokens.has_pairs and len(starts) == 120
    assert bytes(ids.tolist()) == b"user: 1+0\xffassistant: 1\xffuser: 1+0\xffassistant: 2\xff"
    assert bytes(ids[labelled].tolist()) == b" 1\xff 2\xff"
