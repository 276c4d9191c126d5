"""Start-up on a corpus that is too large to read. It is timed, so it needs a quiet machine."""

import json
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.run.preflight import prepare_job
from tests.helpers import CPU, small_config, small_job
from tests.trainer.data.prepare.helpers import prepare, write_rows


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
