"""`meshmoe prepare` with its inputs and its output in a bucket."""

import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from meshmoe.trainer.cli.prepare import main
from meshmoe.trainer.data.prepare import folder
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import locate
from tests.helpers import ROOT
from tests.s3 import server
from tests.trainer.data.prepare.helpers import (
    as_bytes,
    chat,
    contents,
    documents,
    make_tokenizer,
    prepare,
    task,
    write_rows,
)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write(*arguments, out, tokenizer="bytes"):
    assert main([*arguments, f"--tokenizer={tokenizer}", f"--out={out}", "--workers=1"]) == 0


def stored(s3, url):
    return {name.rpartition("/")[2]: s3.cat_file(name) for name in s3.find(url)}


def uploads(s3, url):
    prefix = url.removeprefix("s3://bucket/")
    found = s3.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=prefix)
    return [upload["Key"].removeprefix(prefix) for upload in found.get("Uploads", [])]


def start_upload(s3, url):
    s3.call_s3("create_multipart_upload", Bucket="bucket", Key=url.removeprefix("s3://bucket/"))


def test_processes_that_share_only_a_bucket_write_the_bytes_of_one(url, s3, monkeypatch):
    texts = [f"This is row {n}." for n in range(100)]
    s3.pipe_file(f"{url}/in/a.jsonl", jsonl({"text": text} for text in texts))
    make_tokenizer("bpe")
    s3.put("bpe/", f"{url}/bpe/", recursive=True)
    flags = f"{url}/in", "--part-size=1000", "--shard-tokens=1000"
    command = sys.executable, "-m", "meshmoe", "prepare", *flags, f"--tokenizer={url}/bpe"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    processes = []
    for number in "01":
        Path(number).mkdir()
        arguments = [*command, f"--out={url}/out", "--tasks=2", f"--task={number}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(arguments, cwd=number, text=True, **pipes))
    printed = "".join(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0], printed
    assert "wrote    100 documents" in printed
    write(*flags, out="alone", tokenizer=f"{url}/bpe")
    assert stored(s3, f"{url}/out") == contents("alone")
    assert documents("alone") == prepare(
        write_rows("a.jsonl", ({"text": text} for text in texts)), tokenizer="bpe"
    )
    assert not any(
        secret in printed + repr(contents("alone")) for secret in (server.KEY, server.SECRET)
    )


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_task_downloads_little_but_its_own_slice(suffix, url, s3, proxy):
    generator = random.Random(0)
    rows = [{"text": generator.randbytes(1000).hex()} for _ in range(4000)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), 50)
    content = jsonl(rows) if suffix == "jsonl" else file.getvalue()
    s3.pipe_file(f"{url}/in.{suffix}", content)
    task(5, 8, f"{url}/in.{suffix}", "--part-size=1M", "--workers=1")
    # The first rows are read too, for the fields.
    assert 1 / 8 < sum(request.received for request in proxy.requests) / len(content) < 2 / 8
    text = b"".join(path.read_bytes() for path in Path("out").glob("*.tokens"))[::2]
    assert rows[2750]["text"].encode() in text and abs(text.count(255) - 500) <= 50


def test_the_manifest_is_written_last_and_abandoned_uploads_are_cleared(url, s3, proxy):
    write_rows("in.jsonl", [*({"text": f"This is row {n}."} for n in range(20)), {"text": [1]}])
    flags = "in.jsonl", "--shard-tokens=200", "--field=text"
    with pytest.raises(UserError, match="line 21"):
        write(*flags, out=f"{url}/out")
    assert {"00000.tokens", "unfinished.json"} < set(stored(s3, url))
    assert not {"00001.tokens", "corpus.json"} & set(stored(s3, url))
    for name in ("out/00001.tokens", "out/part00007-00000.images", "outer/00001.tokens"):
        start_upload(s3, f"{url}/{name}")
    proxy.requests.clear()
    write(*flags, "--skip-bad", out=f"{url}/out")
    written = [one.path.rpartition("/")[2] for one in proxy.requests if one.method == "PUT"]
    assert written[-1] == "corpus.json" and "00000.tokens" not in written
    assert uploads(s3, url) == ["/outer/00001.tokens"]
    write(*flags, "--skip-bad", out="alone")
    assert stored(s3, url) == contents("alone")
    s3.rm_file(f"{url}/out/00000.offsets")
    with pytest.raises(UserError, match=r"is damaged: 00000\.offsets"):
        write(*flags, "--skip-bad", out=f"{url}/out")


def test_a_discarded_file_leaves_nothing_and_the_first_claim_wins(url, s3, monkeypatch):
    bucket = folder.open_folder(locate(url))
    monkeypatch.setattr(bucket.path.fs, "default_block_size", 5 << 20)
    file = bucket.open("00000.tokens")
    file.write(bytes(6 << 20))
    assert uploads(s3, url) == ["/00000.tokens"]
    file.discard()
    del file
    for content in (b"first", b"second"):
        bucket.create("claim", content)
    assert stored(s3, url) == {"claim": b"first"} and not uploads(s3, url)


def test_a_folder_or_a_glob_in_a_bucket_selects_what_a_local_one_does(url, s3):
    names = "b/train.jsonl", "a.jsonl", "b.jsonl", "test.jsonl", ".hidden/c.jsonl", "README.md"
    for name in names:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(f"in/{name}", [{"text": name}])
    prepare("in/a.jsonl", out="in/corpus")
    s3.put("in/", f"{url}/in/", recursive=True)
    assert prepare("in") == as_bytes(["a.jsonl", "b/train.jsonl", "b.jsonl"])
    for number, pattern in enumerate(("in", "in/*", "in/**/*.json*", "in/test*", "in/test.jsonl")):
        local = prepare(pattern, out=f"local{number}")
        assert prepare(f"{url}/{pattern}", out=f"remote{number}") == local, pattern


def test_images_are_read_from_beside_their_rows(url, s3, capsys):
    Image.new("RGB", (16, 8), "red").save("a.png")
    s3.put_file("a.png", f"{url}/images/a.png")
    names = "../images/a.png", "gone.png", str(Path("a.png").absolute()), "../../../other/a.png"
    rows = [{"messages": chat("What?", "Red."), "image": name} for name in names]
    s3.pipe_file(f"{url}/rows/in.jsonl", jsonl(rows))
    flags = f"{url}/rows/in.jsonl", "--add-image-tokens", "--patch-size=4", "--skip-bad"
    write(*flags, out=f"{url}/out")
    assert s3.cat_file(f"{url}/out/00000.images") == Path("a.png").read_bytes()
    printed = capsys.readouterr()
    assert "3 bad" in printed.out and "packs" in printed.out
    assert "gone.png, that does not exist" in printed.err
    assert printed.err.count("outside") == 2


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("s3://absent/in.txt", "{url}/out", "the bucket of s3://absent/in.txt does not exist"),
        ("{url}/gone*", "{url}/out", "matches no file"),
        ("in.txt", "s3://absent/out", "--out: the bucket of s3://absent/out does not exist"),
        ("in.txt", "s3://key:hush@bucket/out", "holds a password"),
        ("s3://key:hush@bucket/in.txt", "{url}/out", "holds a password"),
        ("in.txt", "{url}", "is not empty"),
        ("in.txt", "{url}/mine", "is a file"),
        ("in.txt", "{url}/denied", "cannot be written: Access Denied"),
    ],
)
def test_a_mistake_is_named_before_any_work(source, out, message, url, s3, monkeypatch):
    Path("in.txt").write_text("Text.")
    s3.pipe_file(f"{url}/mine", b"mine")
    if "denied" in out:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.READER_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", server.READER_SECRET)
    with pytest.raises(UserError, match=message) as raised:
        write(source.format(url=url), out=out.format(url=url))
    assert "hush" not in str(raised.value) and stored(s3, url) == {"mine": b"mine"}
