"""A corpus in a bucket gives the samples of a local copy, and is read sparingly and ahead."""

import shutil
import threading
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer import stores
from meshmoe.trainer.data import background, ranges, text
from meshmoe.trainer.data.arrays import BLOCK_BYTES, DamagedData
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, column, small_config, small_job, small_run
from tests.images import image_corpus
from tests.s3 import server
from tests.s3.proxy import REFUSE, THROTTLE, VANISH
from tests.trainer.data.prepare.helpers import prepare, write_rows
from tests.trainer.data.prepare.mock_datasets import NAME, MockDatasets
from tests.trainer.data.test_block_cache import wait_until
from tests.trainer.data.test_token_files import IDS, write_megatron

FIXTURES = ROOT / "tests/trainer/data/prepare"
LICENSE = (ROOT / "LICENSE").read_text()
VISION = "model.vision.num_layers=1 model.vision.patch_size=4 train.seq_length=64"


def upload(s3, folder, url):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    s3.pipe({f"{url}/{file.relative_to(folder)}": file.read_bytes() for file in files})


def source(*settings):
    (samples,) = open_corpus(small_config(*settings)).train.sources.values()
    return samples


def contents(*settings):
    """Return the fingerprints, rows and images of all of a config's data."""
    corpus, found = open_corpus(small_config("train.global_batch_size=1", *settings)), []
    positions = np.arange(5, 45)
    for samples in (corpus.train, *corpus.evaluation.values()):
        found += [array.tolist() for array in samples.draw(positions, 3, 1 << 16)]
        found += [image.patches().tolist() for image in samples.draw_images(positions, 3)]
    marks = [(one.tokens.fingerprint, one.tokens.checksum) for one in corpus.all_samples()]
    return found, marks, corpus.tokenizer_fingerprint, len(corpus.skipped_files)


def ranged_bytes(proxy):
    return sum(one.received for one in proxy.requests if "?" not in one.path)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory, s3):
    """A folder with data of every kind, which `s3://bucket/kinds` copies."""
    folder = tmp_path_factory.mktemp("kinds")
    for name in ("format_1", "format_2", "format_3", "format_4"):
        shutil.copytree(FIXTURES / name, folder / name)
    for name in ("megatron", "flat", "texts/sub"):
        (folder / name).mkdir(parents=True)
    write_megatron(folder / "megatron/m", IDS, [100, 50, 250, 600], [0, 2, 3, 4])
    np.save(folder / "ids.npy", IDS)
    for n, name in enumerate(["train_1.bin", "train_2.bin", "val.bin"]):
        np.roll(IDS, n).astype("<u2").tofile(folder / "flat" / name)
    for n, name in enumerate(["a.txt", "sub/b.txt", "sub.txt", ".hidden", "test.txt"]):
        (folder / "texts" / name).write_text(LICENSE[n:3000], "utf-16" if n else "utf-8")
    upload(s3, folder, "s3://bucket/kinds")
    s3.pipe_file("bucket/kinds/texts/", b"")  # as a console marks a folder
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory, s3):
    """A prepared corpus of 18 MB in 18 shards, which `s3://bucket/large` copies."""
    folder = tmp_path_factory.mktemp("large")
    rows = write_rows(folder / "in.jsonl", [{"text": f"{n} {LICENSE}"} for n in range(800)])
    prepare(rows, "--shard-tokens=450000", "--workers=1", out=folder / "out")
    upload(s3, folder / "out", "s3://bucket/large")
    return folder / "out"


@pytest.mark.parametrize(
    "settings",
    [
        "data=tokens data.path=@/format_1/text",
        "data=tokens data.path=@/format_2/text/corpus.json data.mask_documents=true",
        "data=tokens data.path=@/format_2/chat/ train.seq_length=256 data.too_long=drop",
        "data=tokens data.path=@/format_3 train.seq_length=160 objective=dpo",
        "data=tokens data.path=@/format_4 train.seq_length=64",
        "data=tokens data.path=@/megatron/m data.mask_documents=true",
        "data=tokens data.path=@/fl*/train_*.bin eval.sets.val=@/flat/val.bin",
        "data=text data.path=@/texts data.mask_documents=true",
        "data=mixture data.sources.a.path=@/ids.npy data.sources.b.path=@/megatron "
        f"data.sources.c.path={ROOT}/LICENSE data.tokenizer=bytes eval.sets.d=@/texts/a.txt",
    ],
)
def test_every_kind_gives_the_samples_of_a_local_copy(settings, kinds, proxy):
    local = contents(settings.replace("@", str(kinds)))
    assert not proxy.requests
    assert contents(settings.replace("@", "s3://bucket/kinds")) == local
    assert proxy.requests


def test_a_store_with_a_synchronous_client(kinds):
    settings = "data=tokens data.path={}/format_2/text data.mask_documents=true"
    assert contents(settings.format(f"local://{kinds}")) == contents(settings.format(kinds))


def test_a_dataset_on_the_hub(kinds, monkeypatch):
    files = {f"c/{file.name}": file.read_bytes() for file in (kinds / "format_2/text").iterdir()}
    with MockDatasets() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.HfFileSystem.clear_instance_cache()
        urls = f"hf://datasets/{NAME}/c", f"hf://datasets/{NAME}@{hub.publish(files)}/c"
        found = [contents(f"data=tokens data.path={url}") for url in urls]
        hub.shutdown()
    assert found == [contents(f"data=tokens data.path={kinds}/format_2/text")] * 2


def test_a_run_moves_between_a_folder_and_a_bucket_with_the_same_losses(url, s3, proxy):
    upload(s3, image_corpus("images"), url)
    common = f"data=tokens {VISION} train.global_batch_size=4 eval.every=3 schedule.kind=constant"
    wanted = small_run(common, "data.path=images train.steps=9")
    proxy.delay = 0.01
    small_run(common, "data.path=images run_dir=run train.steps=1")
    Path("images").rename("moved")
    small_run(common, f"data.path={url} run_dir=run train.steps=8")
    s3.rm(url, recursive=True)
    rows = small_run(common, "data.path=moved run_dir=run train.steps=9")
    assert column(rows, "loss") == column(wanted, "loss")
    assert column(rows, "eval_loss")[2::3] == column(wanted, "eval_loss")[2::3]
    for file in filter(Path.is_file, Path("run").rglob("*")):
        assert server.SECRET.encode() not in file.read_bytes()


def test_opening_costs_no_request_for_each_shard_and_a_sample_few_bytes(large, proxy):
    for path in ("s3://bucket/large/corpus.json", "s3://bucket/large"):
        proxy.requests.clear()
        samples = source(f"data=tokens data.path={path} train.seq_length=128")
        assert len(samples.tokens.parts) == 18 and len(proxy.requests) <= 10
    local = source(f"data=tokens data.path={large}").tokens
    assert (samples.tokens.fingerprint, samples.tokens.checksum) == (
        local.fingerprint,
        local.checksum,
    )
    assert ranged_bytes(proxy) < 64 * 3 * BLOCK_BYTES
    proxy.requests.clear()
    samples.draw(np.arange(100), 0, 256)
    assert len(proxy.requests) <= 100 and ranged_bytes(proxy) < 100 * 1.2 * BLOCK_BYTES


def test_the_fetcher_reads_what_the_rank_would(large, monkeypatch):
    settings = "data=tokens data.mask_documents=true data.path="
    samples = source(f"{settings}s3://bucket/large data.cache_bytes={1 << 24}")
    cache, positions = samples.tokens.cache, np.arange(20)
    cache.prepare_for(1000)
    wait_until(lambda: cache.fetcher.is_up)
    monkeypatch.setattr(ranges, "_read_if_match", None)  # in this process
    rows = samples.draw(positions, 0, 256)
    cache.fetcher.stop()
    assert np.array_equal(rows, source(f"{settings}{large}").draw(positions, 0, 256))


def test_large_token_files_are_not_scanned(url, s3, proxy):
    s3.pipe_file(f"{url}/train.bin", np.tile(IDS, 5000).astype("<u2").tobytes())
    settings = f"data=tokens data.path={url}/train.bin model.vocab_size=50000"
    small_job(settings)
    assert source(settings).tokens.checksum is None and ranged_bytes(proxy) < 200_000


def test_a_batch_has_many_requests_in_flight(large, proxy):
    samples = source("data=tokens data.path=s3://bucket/large data.mask_documents=true")
    arrived, waits, enough = [], [], threading.Event()

    def hold(method, path):
        """Answer nothing until 48 requests wait."""
        arrived.append(path)
        if len(arrived) >= 48:
            enough.set()
        waits.append(enough.wait(0 if False in waits else 10))

    proxy.fault = hold
    samples.draw(np.arange(64), 0, 256)
    assert waits and all(waits)


@pytest.mark.parametrize("kind", ["documents", "images"])
def test_a_step_finds_all_its_data_fetched_ahead(kind, large, url, s3, proxy, monkeypatch):
    settings = "data.path=s3://bucket/large data.mask_documents=true"
    if kind == "images":
        upload(s3, image_corpus("images", rows=300), url)
        settings = f"data.path={url} {VISION}"
    inputs, submit, submitted, late = Run.inputs, background.submit, [], []

    def recording_submit(*call):
        submitted.append(future := submit(*call))
        return future

    def offline_inputs(run, step):
        for future in submitted:
            assert future.cancelled() or future.exception() is None
        before = len(proxy.requests)
        batches = inputs(run, step)
        late.append(len(proxy.requests) - before)
        return batches

    monkeypatch.setattr(Run, "inputs", offline_inputs)
    monkeypatch.setattr(background, "submit", recording_submit)
    small_run("data=tokens train.global_batch_size=4 train.batch_size_ramp=[[1,2]]", settings)
    assert late == [0, 0, 0]


def test_a_large_text_is_downloaded_once_for_each_version(url, s3, proxy, monkeypatch):
    monkeypatch.setattr(text, "_MAX_IN_MEMORY_BYTES", 1000)
    for content in (LICENSE * 200, LICENSE.upper() * 200):
        s3.pipe_file(f"{url}/a.txt", content.encode())
        for downloads in (1, 0):
            proxy.requests.clear()
            tokens = source(f"data=text data.path={url}/a.txt").tokens
            assert tokens.ids(0, len(tokens)).astype("u1").tobytes() == content.encode()
            assert round(ranged_bytes(proxy) / len(content), 1) == downloads


def test_damage_is_named(kinds, url, s3):
    upload(s3, kinds / "format_2/text", url)
    content = s3.cat_file(f"{url}/00000.tokens")
    s3.pipe_file(f"{url}/00000.tokens", bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(DamagedData, match=f"{url}/00000.tokens is damaged: the block at byte 0"):
        source(f"data=tokens data.path={url}").tokens.ids(0, 5)
    s3.pipe_file(f"{url}/00000.tokens", content[:-2])
    with pytest.raises(UserError, match=r"is damaged: 00000\.tokens has"):
        source(f"data=tokens data.path={url}")


@pytest.mark.parametrize("store", ["s3", "local"])
def test_a_file_that_is_replaced_or_deleted_in_use_is_named(store, url):
    path, ids = f"{url if store == 's3' else f'local://{Path.cwd()}'}/a.bin", np.tile(IDS, 100)
    file = stores.locate(path)
    file.write_bytes(ids.astype("<u2").tobytes())
    tokens = source(f"data=tokens data.path={path}").tokens
    file.write_bytes((ids + 1).astype("<u2").tobytes())
    with pytest.raises(DamagedData, match=r"a\.bin was replaced or deleted while in use"):
        tokens.ids(90_000, 90_005)
    assert source(f"data=tokens data.path={path}").tokens.ids(90_000, 90_001) == ids[90_000] + 1
    file.unlink()
    with pytest.raises(DamagedData, match=r"a\.bin was replaced or deleted while in use"):
        tokens.ids(90_000, 90_005)


def test_an_outage_is_waited_out_as_disk_io(large, proxy):
    tokens = source("data=tokens data.path=s3://bucket/large").tokens
    faults, waiting = [THROTTLE, VANISH], []

    def fault(method, path):
        waiting.append(bool(waiting_for_disk.under_way))
        return faults.pop() if faults else None

    proxy.fault = fault
    assert bytes(tokens.ids(0, 9).tolist()).decode() == f"0 {LICENSE}"[:9]
    assert not faults and all(waiting)


def test_a_failed_request_saves_the_run_and_is_not_called_damage(large, proxy, monkeypatch):
    prefetch, settings = Run.prefetch, "data=tokens data.path=s3://bucket/large run_dir=run"

    def failing_from_step_3(run, step):
        if step == 3:
            run.inputs(2)
            proxy.fault = lambda *_: REFUSE
        prefetch(run, step)

    with monkeypatch.context() as patch, pytest.raises(UserError) as raised:
        patch.setattr(Run, "prefetch", failing_from_step_3)
        small_run(settings)
    assert raised.match(r"(?s)The store did not serve s3://bucket/large/.*Step 2 is saved")
    assert "damaged" not in str(raised.value)
    proxy.fault = lambda *_: None
    assert column(small_run(settings), "step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data=tokens data.path=s3://absent/a", "data.path: the bucket of s3://absent/a does not"),
        ("data=tokens data.path=@/absent", "data.path: s3://bucket/kinds/absent does not exist"),
        ("eval.sets.a=@/absent.txt", "eval.sets.a: s3://bucket/kinds/absent.txt does not exist"),
        ("data=mixture data.sources.a.path=s4://a/b", "data.sources.a.path: .* knows no store"),
        (
            "data=text data.path=s3://key:hush@bucket/a",
            "data.path: this s3:// URL holds a password",
        ),
        ("data=text data.path=@/format_3", "is a prepared corpus"),
        ("data=tokens data.path=@/flat", r"includes val\.bin"),
        ("data=text data.path=@/texts eval.sets.a=@/texts/a.txt", "is in data.path too"),
    ],
)
def test_a_mistake_is_refused_before_any_rank_starts(settings, message, kinds):
    with pytest.raises(UserError, match=message):
        small_job(settings.replace("=@", "=s3://bucket/kinds"))
