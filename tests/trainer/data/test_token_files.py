"""Tokens that other tools have made, and a corpus too large to read."""

import json
import os
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.token_files import open_token_files
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.preflight import prepare_job
from tests.helpers import CPU, small_config, small_job
from tests.trainer.data.prepare.helpers import prepare, write_rows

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


def hundred_billion_prepared():
    prepare(write_rows("in.jsonl", [{"text": "a"}]), out="huge")
    manifest, size = json.loads(Path("huge/corpus.json").read_text()), 10**8
    manifest["shards"] = [{"name": f"{n:05}", "documents": 2, "tokens": size} for n in range(1000)]
    Path("huge/corpus.json").write_text(json.dumps(manifest))
    offsets = np.array([0, size // 2, size], "<i8")
    blocks = [zlib.crc32(bytes(8192))] * (2 * size // 8192) + [zlib.crc32(bytes(2 * size % 8192))]
    np.array([*blocks, zlib.crc32(offsets)], "<u4").tofile("checksums")
    for shard in manifest["shards"]:
        offsets.tofile(f"huge/{shard['name']}.offsets")
        Path(f"huge/{shard['name']}.checksums").unlink(missing_ok=True)
        Path(f"huge/{shard['name']}.checksums").hardlink_to("checksums")
        with Path(f"huge/{shard['name']}.tokens").open("wb") as file:
            file.truncate(2 * size)
    return "data.path=huge data.mask_documents=true"


def hundred_billion_of_megatron():
    count = 10**8  # documents, of which only the last has a place in the sparse index
    with Path("huge.idx").open("wb") as index, Path("huge.bin").open("wb") as data:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        index.seek(34 + 12 * count - 8)
        index.write(struct.pack("<q", 2 * 10**11))
        index.truncate(34 + 20 * count + 8)
        data.truncate(2 * 10**11)
    return "data.path=huge data.mask_documents=true model.vocab_size=256"


@pytest.mark.parametrize("make", [hundred_billion_prepared, hundred_billion_of_megatron])
def test_a_late_batch_of_a_hundred_billion_tokens_comes_at_once(make):
    config = small_config("data=tokens train.seq_length=4096", make())
    small_job()  # torch's own first calls
    started = time.monotonic()
    prepare_job(config, corpus := open_corpus(config))
    assert corpus.fingerprint.startswith("100000000000-")
    (batch,) = Loader(256, 24, 24, 0, 1, CPU, True).training(corpus.train, 20_000_000, 0)
    assert time.monotonic() - started < 2
    assert batch.tokens.shape == (24, 4096)
