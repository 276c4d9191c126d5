"""Tokens that other tools have made."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.token_files import open_token_files
from meshmoe.trainer.errors import UserError
from tests.helpers import CPU, small_config, small_job

IDS = np.random.default_rng(0).integers(1, 50_000, 1000)


def write_megatron(prefix, ids, lengths, documents, dtype="<u2"):
    code, width = {"<u2": (8, 2), "<i4": (4, 4)}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents))
    pointers = np.cumsum([0, *lengths[:-1]]) * width
    arrays = np.array(lengths, "<i4"), pointers.astype("<i8"), np.array(documents, "<i8")
    Path(f"{prefix}.idx").write_bytes(head + b"".join(array.tobytes() for array in arrays))
    ids.astype(dtype).tofile(f"{prefix}.bin")


def opened(path):
    return open_token_files("data.path", Path(path), for_training=True)


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
@pytest.mark.parametrize("path", ["a.b_text", "a.b_text.bin", "a.b_text.idx", ".", "a*"])
def test_megatron_pairs_with_documents_of_several_sequences(path, dtype):
    write_megatron("a.b_text", IDS, [100, 50, 250, 600], [0, 2, 3, 4], dtype)
    tokens = opened(path)
    assert tokens.ids(0, len(tokens)).tolist() == IDS.tolist()
    assert (tokens.starts(0, 1000).tolist(), tokens.starts(1, 400).tolist()) == (
        [0, 150, 400],
        [150],
    )


@pytest.mark.parametrize("ids", [IDS, IDS % 4, IDS % 65])
@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("has_header", [False, True])
def test_flat_files_of_either_width(ids, dtype, has_header):
    for name, part in (("train_1.bin", ids[:601]), ("train_2.bin", ids[601:])):
        head = struct.pack("<3i", 20240520 if dtype == "<u2" else 20240801, 1, len(part))
        header = head.ljust(1024, b"\0") if has_header else b""
        Path(name).write_bytes(header + part.astype(dtype).tobytes())
    assert opened("train_*.bin").ids(0, 2000).tolist() == ids.tolist()


@pytest.mark.parametrize(
    ("path", "damage", "message"),
    [
        ("m", lambda: os.truncate("m.bin", 1000), r"m\.bin has 1,000 bytes, and m\.idx says 2,000"),
        ("m", lambda: os.truncate("m.idx", 40), r"m\.idx is cut short"),
        ("m", lambda: Path("m.idx").write_text("TNTIDX"), "not a memory-mapped Megatron index"),
        ("m.idx", lambda: Path("m.bin").unlink(), r"cannot read .*m\.bin"),
        ("a.bin", lambda: Path("a.bin").write_bytes(b"abc"), "cut short"),
        ("a.bin", lambda: Path("a.bin").touch(), "is empty"),
        (".", lambda: IDS.astype("<u2").tofile("val.bin"), r"val\.bin, which is not for training"),
    ],
)
def test_a_broken_file_is_named(path, damage, message):
    write_megatron("m", IDS, [1000], [0, 1])
    damage()
    with pytest.raises(UserError, match=message):
        opened(path)


def test_flat_ids_of_64_bits():
    IDS.astype("<i8").tofile("a.bin")
    assert opened("a.bin").ids(0, 2000).tolist() == IDS.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "other", "message"),
    [
        ("tokens", "held.bin", "held.bin is in data.path too, and so not held out"),
        ("text", "held.txt", "held.txt is in data.path too, and so not held out"),
        ("text", "rows.jsonl", "rows.jsonl holds rows"),
    ],
)
def test_what_a_training_folder_must_not_hold(kind, other, message):
    Path("all").mkdir()
    for name in (f"main{Path(other).suffix.replace('.jsonl', '.txt')}", other):
        Path("all", name).write_text("word" * 2000)
    with pytest.raises(UserError, match=message):
        small_job(f"data={kind} data.path=all eval.sets.val=all/{other}")


def test_an_end_token_marks_the_documents_of_a_flat_file():
    np.tile([5, 6, 7, 9], 200).astype("<u2").tofile("a.bin")
    settings = "data=tokens data.path=a.bin data.mask_documents=true"
    with pytest.raises(UserError, match="does not say where its documents end"):
        small_job(settings)
    with pytest.raises(UserError, match="end_token is 50256, and the vocabulary has 10 ids"):
        small_job(settings, "data.end_token=50256")
    samples = open_corpus(small_config(settings, "data.end_token=9 train.seq_length=6")).train
    (batch,) = Loader(10, 1, 1, 0, 1, CPU, True).training(samples, 1, None)
    assert batch.tokens.tolist() == [[7, 9, 5, 6, 7, 9]]
    assert batch.labels.tolist() == [[9, -100, 6, 7, 9, -100]]
    assert batch.documents.positions.tolist() == [[0, 1, 0, 1, 2, 3]]
