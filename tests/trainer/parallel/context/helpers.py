"""Prepared data whose sequences pack several documents."""

import random

import pytest

from tests.trainer.data.prepare.helpers import chat, make_tokenizer, prepare, write_rows

ROWS = "train.seq_length=64 train.global_batch_size=4 train.steps=2"
LATENT = "model.latent.kv_rank=8 model.num_query_groups=null model.qk_norm=none"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Prepare short texts and conversations, and return the overrides that train on them."""
    folder, draw = tmp_path_factory.mktemp("documents"), random.Random(0)

    def words(*sizes):
        return "".join(draw.choices("abcdefg ", k=draw.choice(sizes))) + "."

    texts = [{"text": words(0, 1, 5, 14, 30, 90)} for _ in range(100)]
    chats = [{"messages": chat(words(1, 5), words(0, 3, 9, 30))} for _ in range(60)]
    make_tokenizer(bpe := folder / "bpe")
    for name, rows in (("text", texts), ("chat", chats)):
        file = write_rows(folder / f"{name}.jsonl", rows)
        prepare(file, "--shard-tokens=300", tokenizer=bpe, out=folder / name)
    sources = " ".join(f"data.sources.{name}.path={folder / name}" for name in ("text", "chat"))
    return f"data=mixture {sources} data.mask_documents=true {ROWS}"
