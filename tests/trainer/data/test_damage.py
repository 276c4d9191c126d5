"""Damaged data is found before it is learnt from, and the run saves."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data import arrays, text
from meshmoe.trainer.data.arrays import DamagedData
from meshmoe.trainer.data.prepared import open_prepared
from meshmoe.trainer.data.tokenizer import open_tokenizer
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run import driver
from tests.helpers import ROOT, SMALL, TRAIN, column, read_metrics, shell, small_job, small_run
from tests.trainer.checkpoint.helpers import saved
from tests.trainer.data.prepare.helpers import documents, make_tokenizer, prepare, write_rows

LICENSE = (ROOT / "LICENSE").read_text()
IN_ORDER = "data=tokens data.path=out data.shuffle=false train.seq_length=64 run_dir=run"


def overwrite(path, at, content):
    with Path(path).open("r+b") as file:
        file.seek(at)
        file.write(content)


@pytest.fixture
def corpus():
    """2.3M tokens, so that the fingerprint's probes lie far apart."""
    prepare(write_rows("in.jsonl", [{"text": LICENSE}] * 200))
    return Path("out/00000.tokens").read_bytes()


@pytest.mark.slow
def test_a_run_saves_before_a_damaged_block_and_resumes_once_it_is_restored(corpus):
    overwrite("out/00000.tokens", 20_000, bytes(100))  # its block begins in step 6, on rank 0
    command = *TRAIN, *SMALL, *IN_ORDER.split(), "parallel=ep2_fsdp", "train.steps=9"
    result = shell(*command)
    assert result.returncode == 1 and result.stderr.count("error:") == 1
    assert "00000.tokens is damaged: the block at byte 16,384" in result.stderr
    assert saved("run") == ["step-000005"] and "Step 5 is saved" in result.stderr
    Path("out/00000.tokens").write_bytes(corpus)
    assert column(small_run(IN_ORDER, "train.steps=9"), "step") == list(range(1, 10))


@pytest.mark.slow
def test_damage_in_what_is_evaluated_costs_no_step(corpus):
    overwrite("out/00000.tokens", len(corpus) - 9000, b"\1")
    with pytest.raises(UserError, match=r"(?s)fails its checksum.*Step 2 is saved"):
        small_run(IN_ORDER, "eval.every=2 eval.batches=null")


@pytest.mark.parametrize("suffix", ["tokens", "offsets", "labels", "checksums"])
def test_a_flipped_bit_in_any_file_is_found(suffix):
    make_tokenizer("bpe")
    prepare(write_rows("in.jsonl", [{"prompt": "a", "completion": "b"}] * 3), tokenizer="bpe")
    path = Path(f"out/00000.{suffix}")
    overwrite(path, 9, bytes([path.read_bytes()[9] ^ 1]))
    with pytest.raises(DamagedData, match="fails its checksum"):
        documents("out"), open_prepared("test", Path("out")).loss_mask(0, 5)


@pytest.mark.slow
def test_starting_reads_a_small_part_of_a_corpus(corpus, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(arrays.os, "pread", lambda f, n, at: sizes.append(n) or pread(f, n, at))
    small_run(IN_ORDER, "train.steps=1")
    assert 0 < sum(sizes) < 2 * 64 * 3 * arrays.BLOCK_BYTES < len(corpus)  # the probes, twice


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "npy", "prepared"])
@pytest.mark.parametrize("damage", ["truncated", "rewritten"])
def test_a_file_that_changes_in_mid_run_stops_it_with_a_save(kind, damage, monkeypatch):
    Path("in.txt").write_text(LICENSE * 100)
    np.save("in.npy", np.frombuffer(Path("in.txt").read_bytes(), np.uint8))
    prepare("in.txt")
    data, path = {
        "text": ("data=text data.path=in.txt", "in.txt"),
        "npy": ("data=tokens data.path=in.npy", "in.npy"),
        "prepared": ("data=tokens data.path=out", "out/00000.tokens"),
    }[kind]
    evaluate = driver._evaluate_if_due

    def damaging(run, step, *args):
        if step == 2 and damage == "truncated":
            os.truncate(path, 200)
        elif step == 2:
            overwrite(path, 200, b"\1" * (Path(path).stat().st_size - 200))
        return evaluate(run, step, *args)

    monkeypatch.setattr(driver, "_evaluate_if_due", damaging)
    with pytest.raises(UserError, match=rf"(?s){path}.*Step 3 is saved"):
        small_run(data, "run_dir=run train.steps=9")
    assert saved("run") == ["step-000003"] and len(read_metrics("run")) == 3


@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_a_resume_sees_a_change_between_the_probes(kind):
    for out, letter in (("first", "a"), ("out", "b")):
        Path("in.txt").write_text(LICENSE + letter + LICENSE * 99)
        prepare("in.txt", out=out)
        path = "in.txt" if kind == "text" else out
        settings = f"data={kind} data.path={path} run_dir=run"
        if letter == "a":
            small_run(settings)
    with pytest.raises(UserError, match="is not the data that the run has read"):
        small_run(settings, "train.steps=4")


def test_a_text_with_a_zeroed_stretch_is_refused():
    Path("in.txt").write_text(LICENSE + "\0" * 4096 + LICENSE)
    with pytest.raises(UserError, match="run of zero bytes"):
        small_job("data=text data.path=in.txt")


@pytest.mark.parametrize("size", [600, 9001])
def test_8_bit_ids_are_not_read_as_16_bit_ones(size):
    letters = np.frombuffer(LICENSE.encode(), np.uint8)[200 : 200 + size]
    for ids in (letters, np.unique(letters, return_inverse=True)[1], letters % 4 * (letters % 2)):
        ids.astype(np.uint8).tofile("ids.bin")
        with pytest.raises(UserError, match="8-bit ids"):
            small_job("data=tokens data.path=ids.bin")
        ids.astype("<u2").tofile("ids.bin")
        assert small_job("data=tokens data.path=ids.bin").config.model.vocab_size == ids.max() + 1


@pytest.mark.parametrize("line", [LICENSE, "世界、こんにちは。\n", "one line with no end "])
def test_tokenising_in_segments_changes_no_id(line, monkeypatch):
    monkeypatch.setattr(text, "_SEGMENT_BYTES", 1000)
    monkeypatch.setattr(text, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    content = line * (30_000 // len(line))
    Path("in.txt").write_text(content)
    wanted = make_tokenizer("bpe").encode(content).ids
    for _ in range(2):
        opened = text.Text(
            "key", [Path("in.txt")], open_tokenizer("bpe"), final_newline=False
        ).open()
        assert opened.ids[:].tolist() == wanted
        monkeypatch.setattr(text.Text, "_write", None)  # the second time, it is in the cache


@pytest.mark.slow
def test_text_takes_the_same_memory_at_ten_times_the_size():
    make_tokenizer("bpe")
    script = (
        "from pathlib import Path; from meshmoe.trainer.data.text import Text; "
        "from meshmoe.trainer.data.tokenizer import open_tokenizer; "
        "Text('', [Path('in.txt')], open_tokenizer('bpe'), final_newline=False).open(); "
        "print(*[l.split()[1] for l in open('/proc/self/status') if 'VmHWM' in l])"
    )
    peaks, environment = [], os.environ | {"XDG_CACHE_HOME": "cache", "PYTHONPATH": str(ROOT)}
    for copies in (270, 2700):  # 3 and 30 MB, on one line
        Path("in.txt").write_text(LICENSE.replace("\n", " ") * copies)
        peaks.append(int(shell(sys.executable, "-c", script, env=environment).stdout))
    assert peaks[1] < 1.2 * peaks[0]
