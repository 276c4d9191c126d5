"""Images in a run's samples: their places, mixing, truncation, damage and the stored format."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data.arrays import DamagedData
from meshmoe.trainer.data.corpus import conversation_offsets, open_corpus
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.data.pixels import ImageSettings, to_patches
from meshmoe.trainer.data.prepared import open_prepared
from meshmoe.trainer.data.samples import Packs
from meshmoe.trainer.data.summary import _describe
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, small_config
from tests.images import IMAGE_TOKEN, VOCABULARY, image_corpus, noise
from tests.trainer.data.prepare.helpers import prepare, write_rows

FIXTURE = Path(__file__).with_name("prepare") / "format_4"


def corpus_of(settings):
    return open_corpus(small_config("train.seq_length=64 train.global_batch_size=2", settings))


def mixture(*paths):
    return " ".join(["data=mixture", *(f"data.sources.s{n}.path={p}" for n, p in enumerate(paths))])


def assert_images_cover_their_tokens(rows, images):
    covered = np.zeros(rows.ids.shape, int)
    for image in images:
        covered[image.row, image.start : image.start + np.prod(image.grid) // 4] += 1
    assert images and (covered == (rows.ids == IMAGE_TOKEN)).all()
    assert covered.sum() == sum(np.prod(image.grid) // 4 for image in images)
    assert not rows.loss_mask[covered > 0].any()
    assert images == sorted(images, key=lambda image: (image.row, image.start))


def test_images_match_the_rows_in_a_mixture_with_text_and_in_any_slice_of_a_batch():
    image_corpus("a"), image_corpus("b", seed=1, share=0.3), image_corpus("chats", share=0)
    prepare(ROOT / "LICENSE", out="text")
    corpus = corpus_of(f"{mixture('a', 'text', 'b', 'chats', ROOT / 'LICENSE')} eval.every=1")
    assert corpus.images == ImageSettings(4, 2, 64, 65536, IMAGE_TOKEN) and corpus.trains_on_images
    train, positions = corpus.train.with_offsets({"s0": 5}), np.arange(7, 207)
    images = train.draw_images(positions, 3)
    assert_images_cover_their_tokens(train.draw(positions, 3, VOCABULARY), images)
    for row in range(12):
        alone = train.draw_images(positions[row : row + 1], 3)
        assert [one._replace(row=row) for one in alone] == [i for i in images if i.row == row]
    held_out, indices = corpus.evaluation["s0"], np.array([0, 0])
    trained = train.sources["s0"].images(np.arange(len(train.sources["s0"])))
    numbers = [image.number for image in trained + held_out.images(np.arange(len(held_out)))]
    assert sorted(numbers) == list(range(len(held_out.tokens.images)))
    assert corpus.evaluation["s1"].images(indices) == []
    summary = list(_describe(train.sources["s0"], 0))[-1]
    assert summary.startswith(f"{len(trained)} images, from 8 x 8 to 32 x 32 pixels: 1 to 16 tok")


def test_each_side_of_a_pair_has_the_images_which_are_stored_once():
    folder = image_corpus("pairs", 24, pairs=True)
    train, positions = corpus_of("data=tokens data.path=pairs objective=dpo").train, np.arange(30)
    images = train.draw_images(positions, 0)
    assert_images_cover_their_tokens(train.draw(positions, 0, VOCABULARY), images)
    inputs = [file.stat().st_size for file in Path("pairs-inputs").glob("*.png")]
    assert (folder / "00000.images").stat().st_size == sum(inputs)
    assert len(images[0].store) == 2 * len(inputs)


def test_truncation_never_splits_an_image():
    image_corpus("a")
    tokens = open_prepared("test", Path("a"))
    for length, truncate in itertools.product(range(14, 30), (True, False)):
        samples = Packs(tokens, conversation_offsets(tokens), length, truncate)
        indices = np.arange(len(samples))
        images = samples.images(indices)
        assert len(images) == len(samples.image_grids()) < len(tokens.images)
        if truncate or images:
            assert_images_cover_their_tokens(samples.read(indices, VOCABULARY), images)


def test_the_corpus_says_which_images_it_has_and_refuses_two_patch_sizes():
    image_corpus("a", 8), image_corpus("chats", 24, share=0), image_corpus("b", 8, patch_size=2)
    assert corpus_of(mixture("chats")).images is None
    for settings in (
        f"{mixture('chats')} eval.sets.a=a",
        f"{mixture('chats', 'a')} data.sources.s1.weight=0",
    ):
        corpus = corpus_of(settings)
        assert corpus.images and not corpus.trains_on_images
    with pytest.raises(UserError, match=r"s0.path: a was prepared with patch_size 4, .* b with 2"):
        corpus_of(mixture("a", "b"))


def test_the_fingerprint_covers_the_images_and_not_the_shards():
    def fingerprint(out, *flags):
        prepare("in.jsonl", "--add-image-tokens", *flags, out=out)
        return open_prepared("test", Path(out)).fingerprint

    write_rows("in.jsonl", [{"image": "a.png", "prompt": "a", "completion": "b"}] * 3)
    noise(8, 8).save("a.png")
    first = fingerprint("first")
    assert fingerprint("sharded", "--shard-tokens=9") == first
    noise(8, 8, seed=1).save("a.png")
    assert fingerprint("other") != first


@pytest.mark.parametrize("suffix", [".images", ".image_index"])
def test_damage_is_found_before_it_is_learnt_from(suffix):
    file = image_corpus("a", 12) / f"00000{suffix}"
    data = file.read_bytes()
    file.write_bytes(data[:60] + bytes([data[60] ^ 1]) + data[61:])
    with pytest.raises(DamagedData, match=rf"00000\{suffix} is damaged"):
        for image in corpus_of(mixture("a")).train.draw_images(np.arange(12), None):
            image.patches()
    file.write_bytes(data[:-1])
    with pytest.raises(UserError, match=rf"00000\{suffix} has [\d,]+ bytes"):
        corpus_of(mixture("a"))


def test_format_4_is_still_read():
    """Never write these files again: every version must read them as they are."""
    manifest = json.loads((FIXTURE / "corpus.json").read_text())
    assert [shard["images"] for shard in manifest["shards"]] == [1, 0, 2]
    corpus = corpus_of(f"{mixture(FIXTURE)} data.eval_fraction=0 train.seq_length=128")
    samples, indices = corpus.train.sources["s0"], np.arange(1)
    images = samples.images(indices)
    assert_images_cover_their_tokens(samples.read(indices, VOCABULARY), images)
    assert samples.tokens.fingerprint == "102-888751137bb7ac52"
    with ThreadPoolExecutor(3) as pool:
        patches = list(pool.map(ImageRef.patches, images))
    for ours, (width, height) in zip(patches, [(8, 16), (16, 16), (16, 8)], strict=True):
        expected = to_patches(noise(width, height), (height // 4, width // 4), corpus.images)
        assert np.array_equal(ours, expected)
