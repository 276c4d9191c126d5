"""The sample order, the loader, the held-out split, and text files."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.samples import Windows, sample_order
from meshmoe.trainer.data.sources import SINGLE_SOURCE, open_sources
from meshmoe.trainer.data.tokens import Part, Tokens
from meshmoe.trainer.errors import UserError
from tests.helpers import CPU, small_config, small_job

TEXT = "Où est\nla plume?\n"
NUMBERED = Windows(
    Tokens("numbers", [Part(np.arange(50)), Part(np.arange(50, 101))]), range(101), 4
)


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1000])
def test_each_epoch_visits_each_sample_once(size):
    first, second = sample_order(np.arange(2 * size), size, seed=3).reshape(2, size).tolist()
    assert sorted(first) == sorted(second) == list(range(size))
    if size >= 64:
        assert first != second
        assert first != sample_order(np.arange(size), size, seed=4).tolist()
        assert abs(np.corrcoef(first, np.arange(size))[0, 1]) < 3 / size**0.5


def test_order_needs_no_table():
    positions = np.arange(10**14, 10**14 + 5)
    together = sample_order(positions, 10**13, 0).tolist()
    assert together == [sample_order(one[None], 10**13, 0)[0] for one in positions]


def test_sample_i_is_tokens_is_to_is_plus_s():
    (batch,) = Loader(101, 2, 2, 0, 1, CPU).training(NUMBERED, 24, seed=None)
    assert batch.tokens.tolist() == [[96, 97, 98, 99], [0, 1, 2, 3]]
    assert batch.labels.tolist() == [[97, 98, 99, 100], [1, 2, 3, 4]]


def test_ranks_read_slices_of_one_global_batch():
    (global_batch,) = Loader(101, 12, 12, 0, 1, CPU).training(NUMBERED, 18, seed=1)
    micro_batches = [
        b for r in range(3) for b in Loader(101, 12, 2, r, 3, CPU).training(NUMBERED, 18, 1)
    ]
    assert torch.equal(torch.cat([part.tokens for part in micro_batches]), global_batch.tokens)


def test_evaluation_labels_each_sample_once():
    loaders = [Loader(101, 12, 2, rank, 3, CPU) for rank in range(3)]
    batches = [
        b for one in loaders for step, _ in one.evaluation_batches(NUMBERED, None) for b in step
    ]
    labels = torch.cat([batch.labels for batch in batches])
    assert sorted(labels[labels != IGNORED_LABEL].tolist()) == list(range(1, 101))


def test_held_out_data_is_the_end_and_never_trained_on():
    np.save("ids.npy", np.arange(1000, dtype=">u2"))
    job = small_job("data=tokens data.path=ids.npy data.eval_fraction=0.1 eval.every=1")
    corpus = open_corpus(job.config)
    trained, held_out = (
        samples.draw(np.arange(200), 0, 1000).ids
        for samples in (corpus.train, corpus.evaluation[SINGLE_SOURCE])
    )
    assert (trained.min(), trained.max(), held_out.min(), held_out.max()) == (0, 896, 900, 996)
    assert job.config.model.vocab_size == 1000


def test_a_batch_is_checked_where_the_file_was_too_large_to_scan():
    with pytest.raises(UserError, match="token id 8, past the vocabulary of 8"):
        NUMBERED.read(np.array([1]), vocabulary=8)


def text_of(path):
    (tokens,) = open_sources(small_config(f"data=text data.path={path}")).sources.values()
    return bytes(tokens.ids(0, len(tokens)).tolist())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(encoding, newline):
    Path("a.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert text_of("a.txt") == TEXT.encode()


def test_a_folder_is_its_visible_files_in_order():
    for name, text in {
        "b/c.md": "two",
        "a.txt": "one\n",
        ".git/x": "no",
        "d": "",
        "e": "3",
    }.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(text)
    Path("elsewhere").mkdir()
    Path("elsewhere/linked.txt").write_text("4")
    Path("in/link").symlink_to("../elsewhere")
    Path("in/loop").symlink_to(".")
    assert text_of("in") == b"one\ntwo\n3\n4\n"
    Path("in/f.gz").write_bytes(gzip.compress(b"four"))
    with pytest.raises(UserError, match=r"f\.gz is a gzip file"):
        text_of("in")
