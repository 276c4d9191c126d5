"""Packing conversations into sequences, and those that do not fit."""

import random
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.packing import Packing
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.errors import UserError
from tests.helpers import compose, small_config, small_job
from tests.trainer.data.prepare.helpers import CHATML, chat, make_tokenizer, prepare, write_rows


def first_fit_decreasing(lengths, capacity):
    packs = []
    for length in sorted(lengths, reverse=True):
        if (pack := next((p for p in packs if sum(p) + length <= capacity), None)) is None:
            packs.append(pack := [])
        pack.append(length)
    return packs


@pytest.mark.parametrize("capacity", [7, 64, 300])
def test_it_is_first_fit_decreasing_and_takes_each_conversation_once(capacity):
    lengths = sorted(random.Random(capacity).choices(range(1, 100), k=600))
    packing, fitting = Packing(Counter(lengths), capacity), [n for n in lengths if n <= capacity]
    packs = [packing.members(pack) for pack in range(packing.packs)]
    assert [[lengths[n] for n in pack] for pack in packs] == first_fit_decreasing(fitting, capacity)
    assert sorted(n for pack in packs for n in pack) == list(range(len(fitting)))
    assert packing.too_long == 600 - len(fitting)


def test_millions_of_conversations_pack_at_once():
    started = time.process_time()
    packing = Packing({length: 10**7 // length for length in range(20, 9000)}, 8192)
    assert time.process_time() - started < 2
    assert packing.tokens / (packing.packs * 8192) > 0.99


def test_conversations_are_not_split_and_are_either_trained_on_or_held_out():
    make_tokenizer("bpe")
    rows = [{"messages": chat(f"{n}?", "ab " * (n % 23))} for n in range(200)]
    made = prepare(write_rows("in.jsonl", rows), "--shard-tokens=2000", tokenizer="bpe")
    settings = "data=tokens data.path=out train.seq_length=50 eval.every=1 data.too_long=drop"
    corpus = open_corpus(small_config(settings))
    for samples, expected in (
        (corpus.train, made[:190]),
        (corpus.evaluation[SINGLE_SOURCE], made[190:]),
    ):
        packs, found = samples.draw(np.arange(len(samples)), 1, 402), []
        for ids, _, token_mask, starts in zip(*packs, strict=True):
            found += [
                one.tolist()
                for one in np.split(ids[token_mask], starts[token_mask].nonzero()[0][1:])
            ]
        assert sorted(found) == sorted(ids for ids in expected if len(ids) <= 50)
        assert not (packs.loss_mask & ~packs.token_mask).any()
    with pytest.raises(UserError, match=r"0 packs of 8.*190 too long.*Raise the length"):
        small_job(settings, "train.seq_length=8")


def chats_of(lengths):
    make_tokenizer("bpe")
    rows = [{"messages": chat("?", "ü" * (length // 2))} for length in lengths]
    return prepare(write_rows("in.jsonl", rows), tokenizer="bpe")


@pytest.mark.slow
def test_a_length_must_fit_the_conversations_unless_too_long_says():
    made, data = chats_of([20] * 150 + [500] * 48 + [900, 20_000]), "data=tokens data.path=out"
    config = compose(data)
    assert (config.train.seq_length, config.train.global_batch_size) == (1024, 8)
    assert open_corpus(config).evaluation[SINGLE_SOURCE].packing.too_long == 1
    assert open_corpus(compose(data, "train.seq_length=600 train.global_batch_size=2"))
    with pytest.raises(UserError, match=r"50 of 200 .* has 20,0\d\d tokens.*data\.too_long=drop"):
        open_corpus(compose(data, "train.seq_length=128"))
    corpus = open_corpus(compose(data, "train.seq_length=128 data.too_long=truncate"))
    rows = corpus.train.draw(np.arange(len(corpus.train)), None, 402)
    assert rows.token_mask.sum() == sum(min(128, len(ids)) for ids in made[:190])
    assert rows.ids[0, :128].tolist() == made[150][:128]


def test_corpora_of_two_chat_templates_do_not_mix():
    chats_of([20] * 50)
    Path("other.jinja").write_text(CHATML.replace("m.role", "m.role | upper"))
    prepare("in.jsonl", "--chat-template=other.jinja", tokenizer="bpe", out="other")
    with pytest.raises(UserError, match="different chat templates"):
        small_job("data=mixture data.sources.a.path=out data.sources.b.path=other")
