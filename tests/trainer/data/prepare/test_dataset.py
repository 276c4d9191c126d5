"""`--dataset` and `hf://` inputs, with the real `datasets` against a hub on loopback."""

import gzip
import io
import json
import lzma
import sys
import threading
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from meshmoe.trainer.data.prepare import progress
from meshmoe.trainer.errors import UserError
from tests.trainer.data.prepare.helpers import (
    as_bytes,
    chat,
    contents,
    documents,
    prepare,
    task,
    write_rows,
)
from tests.trainer.data.prepare.mock_datasets import NAME, MockDatasets

pytestmark = pytest.mark.slow

DATASET, TOKEN = f"--dataset={NAME}", "hf_never_logged"
TEXTS = [f"This is row {n} of the data." for n in range(12)]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with MockDatasets() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for module, name, value in (
            (huggingface_hub.constants, "ENDPOINT", server.url),
            (huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache")),
            (huggingface_hub.constants, "HF_HUB_OFFLINE", False),
            (
                huggingface_hub.constants,
                "HUGGINGFACE_CO_URL_TEMPLATE",
                server.url + "/{repo_id}/resolve/{revision}/{filename}",
            ),
            (datasets.config, "HF_ENDPOINT", server.url),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache"),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # a request to another host
        ):
            monkeypatch.setattr(module, name, value)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server
        server.shutdown()


def card(**settings):
    return f"---\n{json.dumps(settings)}\n---\n".encode()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def arrow(rows):
    table, file = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def png(width):
    Image.new("RGB", (width, 8), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shards(suffix, encode, rows=ROWS):
    files = {f"data/train-{n}.{suffix}": encode(rows[4 * n : 4 * n + 4]) for n in range(3)}
    return files | {f"data/test-0.{suffix}": encode([{"id": 0, "text": "Held out."}])}


FORMATS = {
    "parquet": parquet,
    "jsonl.gz": lambda rows: gzip.compress(jsonl(rows), mtime=0),
    # These two are streamed by `datasets`.
    "arrow": arrow,
    "jsonl.xz": lambda rows: lzma.compress(jsonl(rows)),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_tasks_stream_their_own_files_of_a_split(suffix, hub):
    hub.publish(shards(suffix, FORMATS[suffix]))
    flags = DATASET, "--part-size=50"
    theirs = datasets.load_dataset(NAME, revision=hub.refs["main"], split="train", streaming=True)
    assert (
        prepare(*flags, out="alone") == as_bytes(row["text"] for row in theirs) == as_bytes(TEXTS)
    )
    for number in (2, 0, 1):
        hub.downloads.clear()
        task(number, 3, *flags)
        # `datasets` reads the start of the first file for the columns' types.
        probed = {f"data/train-0.{suffix}"} if suffix in ("arrow", "jsonl.xz") else set()
        assert set(hub.downloads) == {f"data/train-{number}.{suffix}", *probed}
    assert contents("out") == contents("alone")


def test_all_tasks_read_the_commit_that_the_first_one_found(hub, monkeypatch, capsys):
    first = hub.publish(shards("jsonl", jsonl))
    flags = DATASET, "--part-size=50"
    task(0, 3, *flags)
    newer = hub.publish(shards("jsonl", jsonl, ROWS[::-1]))
    with pytest.raises(UserError, match=f"It reads {NAME} at {first}"):
        task(1, 3, *flags, f"--revision={newer}")
    with monkeypatch.context() as patch:  # as if it had started before the first task's claim
        answers = [progress.pinned_dataset, lambda _: None]
        patch.setattr(progress, "pinned_dataset", lambda folder: answers.pop()(folder))
        task(1, 3, *flags)
    task(2, 3, *flags)
    assert documents("out") == prepare(*flags) == as_bytes(TEXTS)
    record = json.loads(Path("out/corpus.json").read_text())["dataset"]
    assert record == {
        "name": NAME,
        "config": "default",
        "split": "train",
        "revision": "main",
        "commit": first,
    }
    assert prepare(*flags, out="new") == as_bytes(TEXTS[::-1])
    assert f"Bearer {TOKEN}" in hub.tokens
    assert TOKEN not in repr((contents("out"), capsys.readouterr()))


def test_the_card_decides_the_files_and_rows_of_a_configuration(hub):
    configs = [
        {"config_name": "a", "data_files": [{"split": "dev", "path": "x/*.csv"}]},
        {"config_name": "b", "data_files": "y.csv", "sep": "~"},
    ]
    files = {"x/1.csv": "\n".join(["text", *TEXTS]).encode(), "y.csv": b"id~text\n1~One, two\n"}
    hub.publish(files | {"README.md": card(configs=configs)}, "v1")
    Path(NAME).mkdir(parents=True)  # a local folder of that name is not read
    flags = DATASET, "--revision=v1"
    assert prepare(*flags, "--config=a", "--split=dev") == as_bytes(TEXTS)
    assert prepare(*flags, "--config=b", out="b") == as_bytes(["One, two"])
    for wrong, message in (
        ([], "needs --config, with one of: a, b"),
        (["--config=c"], "needs --config, with one of: a, b"),
        (["--config=a"], "has no 'train', only dev"),
        (["--revision=v2"], "has no branch, tag or commit 'v2'"),
        (["--dataset=lab/absent"], "is not on the hub, or it is private"),
        (["--dataset=lab/gated"], "is gated"),
        (["--dataset=./data/x"], "takes the hub's OWNER/NAME"),
    ):
        with pytest.raises(UserError, match=message):
            prepare(*flags, *wrong, out="never")
    assert not Path("never").exists()


@pytest.mark.parametrize("layout", ["parquet", "imagefolder"])
def test_a_dataset_with_images_gives_the_shards_of_the_same_local_rows(layout, hub):
    rows = [{"prompt": "What is it?", "completion": f"Number {n}."} for n in range(2)]
    images = {f"{n}.png": png(8 + 8 * n) for n in range(2)}
    for name, content in images.items():
        Path(name).write_bytes(content)
    named = list(zip(rows, images, strict=True))
    write_rows("in.jsonl", [row | {"image": name} for row, name in named])
    if layout == "parquet":
        cells = [row | {"image": {"bytes": images[name], "path": name}} for row, name in named]
        hub.publish({"train.parquet": parquet(cells)})
    else:
        files = images | {"metadata.jsonl": jsonl(row | {"file_name": name} for row, name in named)}
        hub.publish({f"train/{name}": content for name, content in files.items()})
    flags = "--add-image-tokens", "--patch-size=4"
    assert prepare(DATASET, *flags) == prepare("in.jsonl", *flags, out="local")
    assert Path("out/00000.images").read_bytes() == b"".join(images.values())


def test_messages_that_are_stored_as_json_text_are_parsed(hub):
    rows = [{"messages": chat("Hello?", "Yes.")}]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(rows, features).to_parquet(file := io.BytesIO())
    info = {"features": [{"name": "messages", "list": "json"}]}
    hub.publish({"train.parquet": file.getvalue(), "README.md": card(dataset_info=info)})
    local = prepare(write_rows("in.jsonl", rows), "--add-image-tokens", out="local")
    assert prepare(DATASET, "--add-image-tokens") == local


def test_a_url_names_a_file_a_folder_or_a_glob_of_the_hub(hub):
    hub.publish(shards("parquet", parquet) | {"README.md": b"About.", ".gitattributes": b"*"})
    root = f"hf://datasets/{NAME}"
    assert prepare(root) == prepare(f"{root}@main/data/train-*", out="glob") == as_bytes(TEXTS)
    assert prepare(f"{root}/data/test-0.parquet", out="file") == as_bytes(["Held out."])
    for url in (f"{root}/absent", "hf://datasets/lab/absent/data"):
        with pytest.raises(UserError, match="does not exist"):
            prepare(url, out="never")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"with its \[datasets\] extra"):
        prepare(DATASET)
