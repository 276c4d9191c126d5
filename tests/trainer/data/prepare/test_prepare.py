"""The command: its tokens, its workers, a kill, and the format."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from meshmoe.trainer.cli import main
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.prepared import open_prepared
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, column, small_job, small_run
from tests.launch.test_launch import assert_all_leave
from tests.trainer.data.prepare.helpers import (
    as_bytes,
    contents,
    documents,
    make_tokenizer,
    prepare,
    write_rows,
)

PARAGRAPHS = [text for text in (ROOT / "LICENSE").read_text().split("\n\n") if text.strip()]
FIXTURE = Path(__file__).with_name("format_1")


def corpus(name="in.jsonl", count=60):
    texts = random.Random(0).choices(PARAGRAPHS, k=count)
    write_rows(name, ({"text": text} for text in texts))
    return texts


def test_the_tokens_are_transformers_with_an_end_and_a_special_token_stays_text(capsys):
    make_tokenizer("bpe")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("bpe")
    texts = [*PARAGRAPHS, "a <|endoftext|> b<|im_end|>"]
    write_rows("in.jsonl", [{"text": text} for text in [*texts, "", None]])
    ours = prepare("in.jsonl", "--shard-tokens=1000", tokenizer="bpe")
    assert ours == [[*theirs.encode(text, split_special_tokens=True), 0] for text in texts]
    assert min(ours[-1][:-1]) > 2 and theirs.decode(ours[-1][:-1]) == texts[-1]
    printed, total = capsys.readouterr().out, sum(map(len, ours))
    assert f"{len(texts)} documents, {total:,} tokens, in 5 shards" in printed
    assert "2 rows: 2 empty, 0 bad" in printed


def test_a_tokenizer_with_a_post_processor_and_a_large_vocabulary():
    vocabulary = ["<unk>", "<s>", "</s>", *"a</s>", *(f"w{n}" for n in range(70_000))]
    tokenizer = Tokenizer(models.Unigram([(p, -1.0) for p in dict.fromkeys(vocabulary)], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(vocabulary[:3])
    special = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    Path("uni").mkdir()
    tokenizer.save("uni/tokenizer.json")
    write_rows("in.jsonl", [{"text": "w69999 </s>"}])
    assert prepare("in.jsonl", tokenizer="uni") == [[1, 70_007, 4, 5, 6, 7, 2]]
    assert prepare("in.jsonl", "--end-token=a", tokenizer="uni", out="a")[0][-1] == 3


@pytest.mark.slow
def test_a_killed_command_resumes_and_the_worker_count_changes_no_byte(capsys):
    make_tokenizer("bpe")
    corpus(count=12_000)
    flags = "in.jsonl", "--shard-tokens=100K"
    command = [sys.executable, "-m", "meshmoe", "prepare", *flags, "--tokenizer=bpe", "--out=out"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([*command, "--workers=3"], env=environment) as process:
        while not Path("out/00003.tokens").exists():
            assert process.poll() is None
            time.sleep(0.005)
        children = psutil.Process(process.pid).children()
        process.kill()
    assert len(children) >= 3
    assert_all_leave(children)
    with pytest.raises(UserError, match="out is unfinished"):
        small_job("data=tokens data.path=out")
    with pytest.raises(UserError, match="unfinished work of other files or settings"):
        prepare(*flags)
    kept = Path("out/00002.tokens").stat().st_mtime_ns
    prepare(*flags, "--workers=2", tokenizer="bpe")
    assert Path("out/00002.tokens").stat().st_mtime_ns == kept
    prepare(*flags, "--workers=1", tokenizer="bpe", out="alone")
    assert contents("out") == contents("alone")
    assert "resumes  after" in capsys.readouterr().out


def test_fixing_a_file_keeps_the_shards_of_earlier_files():
    first, second = corpus("a.jsonl"), corpus("b.jsonl", 40)
    with Path("b.jsonl").open("a") as file:
        file.write("{broken")
    with pytest.raises(UserError, match=r"b\.jsonl, line 41"):
        prepare("*.jsonl", "--shard-tokens=2000")
    kept = Path("out/00000.tokens").stat().st_mtime_ns
    write_rows("b.jsonl", ({"text": text} for text in second[::-1]))
    assert prepare("*.jsonl", "--shard-tokens=2000") == as_bytes(first + second[::-1])
    assert Path("out/00000.tokens").stat().st_mtime_ns == kept


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("in.jsonl --out full", "full is not empty"),
        ("in.jsonl --out in.jsonl", "is a file"),
        ("in.jsonl --out out --shard-tokens 9", "made from other files or settings"),
        ("in.jsonl --out new --split line", "--split would do nothing"),
        ("in.jsonl", "Give --out"),
        ("gone*.jsonl --out new", "matches no file"),
        ("in.jsonl --out new --field body", "has no field 'body', only text"),
        ("in.jsonl --out new --end-token STOP", "has no token 'STOP'"),
        ("in.jsonl --out new --chat-template full/a", "--chat-template would do nothing"),
        ("in.jsonl --out new --tokenizer full", "has no tokenizer.json"),
        ("in.jsonl --out new --workers 0", "takes an integer ≥ 1"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(flags, message, capsys):
    corpus()
    prepare("in.jsonl")
    Path("full").mkdir()
    Path("full/a").write_text("mine")
    before = contents("out"), contents("full")
    assert main.exit_status(
        lambda: main._dispatch(["prepare", "--tokenizer=bytes", *flags.split()])
    )
    assert message in capsys.readouterr().err
    assert (contents("out"), contents("full")) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("out/00000.tokens", 10), r"00000\.tokens has 10 bytes"),
        (lambda: Path("out/00000.offsets").unlink(), r"00000\.offsets cannot be read"),
        (lambda: Path("out/corpus.json").write_text("{"), "is damaged"),
        (lambda: Path("out/corpus.json").write_text('{"format": 5}'), "format 5.*Upgrade"),
    ],
)
def test_a_damaged_corpus_is_refused(damage, message):
    corpus()
    prepare("in.jsonl")
    damage()
    with pytest.raises(UserError, match=message):
        small_job("data=tokens data.path=out")


@pytest.mark.slow
def test_a_run_takes_its_vocabulary_and_tokenizer_from_the_corpus_and_refuses_another():
    corpus()
    make_tokenizer("bpe")
    make_tokenizer("other", size=399)
    np.save("ids.npy", np.concatenate(prepare("in.jsonl", tokenizer="bpe")))
    prepare("in.jsonl", tokenizer="other", out="else")
    shutil.move("bpe", "moved")
    rows = small_run("data=tokens data.path=out run_dir=run")
    same = small_run("data=tokens data.path=ids.npy model.vocab_size=402")
    assert column(rows, "loss") == column(same, "loss")
    saved = Path("run/checkpoints/step-000003/tokenizer.json")
    assert saved.read_bytes() == Path("moved/tokenizer.json").read_bytes()
    assert small_job("data=tokens data.path=out checkpoint.init_from=run data.tokenizer=moved")
    for settings in (
        "data=tokens data.path=else checkpoint.init_from=run",
        "data=tokens data.path=else run_dir=run train.steps=5 model.vocab_size=402",
        "data=tokens data.path=else data.tokenizer=moved",
        "data=tokens data.path=out eval.sets.a=else",
        "data=mixture data.sources.a.path=out data.sources.b.path=else",
    ):
        with pytest.raises(UserError, match=r"tokenizer .*ids differ"):
            small_run(settings)
    with pytest.raises(UserError, match="of 402 ids, and the model has 300"):
        small_job("data=tokens data.path=out model.vocab_size=300")


def test_format_1_is_still_read():
    """Never write these files again: every version must read them as they are."""
    assert documents(FIXTURE / "text") == as_bytes(["Où est la plume?", "two\nlines", "007"] * 4)
    tokens = open_prepared("test", FIXTURE / "chat")
    ids, labelled = tokens.ids(0, len(tokens)), tokens.loss_mask(0, len(tokens))
    assert bytes(ids.tolist()) == b"user: Hi\xffassistant: Yes?\xffuser: 1+1\xffassistant: 2\xff"
    assert bytes(ids[labelled].tolist()) == b"Yes?\xff2\xff"
    assert tokens.starts(0, len(tokens)).tolist() == [0, 25]
    mixed = " ".join(f"data.sources.{name}.path={FIXTURE / name}" for name in ("text", "chat"))
    job = small_job("data=mixture data.eval_fraction=0 train.seq_length=32", mixed)
    assert (job.config.model.vocab_size, len(open_corpus(job.config).train)) == (256, 5)
    assert small_job(f"data=tokens data.path={FIXTURE}/text data.tokenizer=bytes", TINY)
    assert json.loads((FIXTURE / "text/corpus.json").read_text())["format"] == 1


def test_format_2_is_still_read():
    """Never write these files again either."""
    folder = FIXTURE.with_name("format_2")
    assert documents(folder / "text") == as_bytes(["Où est la plume?", "ab " * 2000] * 3)
    tokens = open_prepared("test", folder / "chat")
    ids, labelled = tokens.ids(0, len(tokens)), tokens.loss_mask(0, len(tokens))
    assert bytes(ids.tolist()) == b"user: Hi\xffassistant: Yes?\xffuser: 1+1\xffassistant: 2\xff"
    assert bytes(ids[labelled].tolist()) == b" Yes?\xff 2\xff"
    assert tokens.stop_tokens() == open_prepared("test", FIXTURE / "chat").stop_tokens() == {255}


TINY = "train.global_batch_size=2 train.seq_length=8"
