"""Tasks write the bytes that one process does, and are never mixed."""

import gzip
import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from meshmoe.trainer.cli.prepare import main
from meshmoe.trainer.data.prepare import assemble, parts
from meshmoe.trainer.data.prepared import open_prepared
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

SMALL = "--part-size=1000", "--shard-tokens=700", "--workers=1"
TEXTS = [f"Row {n} says {'é' * (n % 40)} and no more." for n in range(90)]
ROWS = [{"text": text} for text in TEXTS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def parquet():
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, "in.parquet", row_group_size=7, compression="none")
    return "in.parquet"


def files():
    return [write_rows(f"{n:02d}.jsonl", ROWS[n : n + 5]) for n in range(0, 90, 5)]


def chats(images=False):
    for n in range(3):
        Image.new("RGB", (8 + 8 * n, 8), (n, 0, 0)).save(f"{n}.png")
    rows = [{"messages": chat(text, "Yes.")} for text in TEXTS[:40]]
    for n, row in enumerate(rows[:25] if images else []):  # so the last parts have none
        row["images"] = [f"{n % 3}.png"]
    return [write_rows("in.jsonl", rows), "--add-image-tokens"]


def pairs():
    rows = [{"prompt": text, "chosen": "Yes.", "rejected": "No."} for text in TEXTS[:40]]
    return [write_rows("in.jsonl", rows), "--add-image-tokens"]


# How to write each input, and whether it is divided among the tasks.
INPUTS = {
    "jsonl": (lambda: [write("in.jsonl", "\n".join(LINES))], True),
    "windows": (lambda: [write("in.jsonl", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n")], True),
    "no suffix": (lambda: [write("in", "\n".join(LINES))], True),
    "lines": (lambda: [write("in.txt", "\n".join(TEXTS)), "--split=line"], True),
    "parquet": (lambda: [parquet()], True),
    "small files": (files, True),
    "utf-16": (lambda: [write("in.jsonl", "\n".join(LINES).encode("utf-16"))], False),
    "old mac": (lambda: [write("in.jsonl", "\r".join(LINES))], False),
    "hidden gzip": (
        lambda: [write("in.jsonl", gzip.compress("\n".join(LINES).encode(), 0))],
        False,
    ),
    "array": (lambda: [write("in.json", json.dumps(ROWS, indent=1))], False),
    "csv": (lambda: [write("in.csv", "\n".join(["text", *TEXTS]))], False),
    "paragraphs": (lambda: [write("in.txt", "\n\n".join(TEXTS)), "--split=paragraph"], False),
    "chats": (chats, True),
    "pairs": (pairs, True),
    "images": (lambda: [*chats(images=True), "--patch-size=4"], True),
}


@pytest.mark.parametrize("name", INPUTS)
def test_tasks_in_any_order_write_the_bytes_of_one_process(name):
    make, is_divided = INPUTS[name]
    flags = make()
    undivided = prepare(*flags, "--workers=1", out="whole")
    assert undivided == as_bytes(TEXTS) or name in ("chats", "pairs", "images")
    assert prepare(*flags, *SMALL, out="alone") == undivided
    for number in (2, 1, 0):
        assert not Path("out/corpus.json").exists()
        task(number, 3, *flags, *SMALL)
    assert contents("out") == contents("alone")
    assert any(Path("out").glob("part*")) == is_divided
    ours, whole = (json.loads(Path(one, "corpus.json").read_text()) for one in ("out", "whole"))
    for key in ("format", "kind", "counts", "crc32", "stop_tokens"):
        assert ours[key] == whole[key]


def test_a_slice_may_start_at_any_byte():
    texts = ["a", "bé", "a long line among short ones", "c", "d"]
    write("in.txt", "a\nbé\n\na long line among short ones\r\nc\nd")
    for size in ("1", "2", "7"):
        assert prepare("in.txt", "--split=line", f"--part-size={size}", out=size) == as_bytes(texts)


def test_tasks_that_run_at_once_and_twice_leave_one_corpus():
    flags = *files(), *SMALL
    prepare(*flags, out="alone")
    for attempt in range(3):
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(lambda n, out=attempt: task(n, 5, *flags, out=out), range(5)))
        task(1, 5, *flags, out=attempt)
        assert contents(str(attempt)) == contents("alone")


def test_a_failed_task_is_run_again_alone(capsys):
    names = files()
    good = Path(names[-1]).read_text()
    write(names[-1], good.replace("{", "[", 1))
    task(0, 3, *names, *SMALL)
    with pytest.raises(UserError, match=r"85\.jsonl, line 1 is not valid JSON"):
        task(2, 3, *names, *SMALL)
    task(1, 3, *names, *SMALL)
    assert "waits    for task 2." in capsys.readouterr().out
    with pytest.raises(UserError, match="out is unfinished"):
        open_prepared("test", Path("out"))
    written = {path: path.stat().st_mtime_ns for path in Path("out").glob("*.tokens")}
    write(names[-1], good)
    task(2, 3, *names, *SMALL)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    prepare(*names, *SMALL, out="alone")
    assert contents("out") == contents("alone")


def test_a_bad_row_is_located_and_can_be_skipped_by_its_task_alone():
    write("in.jsonl", "\n".join([*LINES[:80], "{broken", *LINES[80:]]))
    with pytest.raises(UserError, match=r"in\.jsonl, line 81 is not valid"):
        prepare("in.jsonl", *SMALL, out="alone")
    task(0, 2, "in.jsonl", *SMALL)
    with pytest.raises(UserError, match=r"line (\d+) after the first (\d+) bytes") as raised:
        task(1, 2, "in.jsonl", *SMALL)
    line, offset = (
        int(word) for word in str(raised.value).split() if word.isdigit() and word != "2"
    )
    assert Path("in.jsonl").read_bytes()[offset:].splitlines()[line - 1] == b"{broken"
    task(1, 2, "in.jsonl", *SMALL, "--skip-bad")
    assert prepare("in.jsonl", *SMALL, "--skip-bad", out="alone") == as_bytes(TEXTS)
    assert contents("out") == contents("alone")


@pytest.mark.parametrize(
    ("change", "named"),
    [("--field=text", "--field"), ("--part-size=900", "--part-size"), ("more.txt", "the inputs")],
)
def test_a_task_with_other_settings_is_refused(change, named):
    flags = *files(), *SMALL
    write("more.txt", "More.")
    task(0, 2, *flags)
    before = sorted(Path("out").rglob("*"))
    with pytest.raises(UserError, match=f"other files or settings. It differs in {named}\\."):
        task(1, 2, *flags, change)
    assert sorted(Path("out").rglob("*")) == before


def test_a_task_that_read_an_earlier_version_of_a_file_must_run_again():
    names = files()
    task(0, 2, *names, *SMALL)
    write(names[0], Path(names[0]).read_text().replace("Row", "New"))
    with pytest.raises(UserError, match=r"other versions of the inputs.* run task 0 again"):
        task(1, 2, *names, *SMALL)
    for number in (0, 1):
        task(number, 2, *names, *SMALL)
    assert documents("out") == prepare(*names, *SMALL, out="alone") != as_bytes(TEXTS)


def test_a_lost_shard_or_another_limit_stops_the_last_task():
    flags = *files(), *SMALL
    task(0, 2, *flags, "--skip-bad", "--max-document-size=50")
    with pytest.raises(UserError, match="run task 0 again"):
        task(1, 2, *flags)
    max(Path("out").glob("part*.tokens")).unlink()
    with pytest.raises(UserError, match="run task 1 again"):
        task(0, 2, *flags)
    task(1, 2, *flags)
    assert documents("out") == as_bytes(TEXTS)


def test_one_process_or_another_number_of_tasks_finishes_the_work(capsys):
    flags = *files(), *SMALL
    task(3, 4, *flags)
    task(0, 50, *flags)
    assert "only 11 of the 50 tasks will have work" in capsys.readouterr().err
    assert prepare(*flags) == as_bytes(TEXTS)
    assert "resumes  after" in capsys.readouterr().out


def test_a_wrong_flag_leaves_the_folder_free_and_kinds_do_not_mix():
    write_rows("a.jsonl", ROWS[:20])
    write_rows("b.jsonl", [{"messages": chat(text, "Yes.")} for text in TEXTS[:9]])
    flags = "a.jsonl", "b.jsonl", "--add-image-tokens", *SMALL
    with pytest.raises(UserError, match="has no field 'body'"):
        task(0, 2, *flags, "--field=body")
    task(0, 2, *flags)
    with pytest.raises(UserError, match=r"b\.jsonl holds conversations, and the files before"):
        task(1, 2, *flags)
    assert not Path("out/corpus.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out=out --task=0", "needs --tasks N"),
        ("--out=out --task=2 --tasks=2", "count from 0"),
        ("--out=out --tasks=2", "needs --task I, or hydra/launcher=slurm"),
        ("--show=1 --task=0 --tasks=2", "Tasks need --out"),
        ("--out=out hydra/launcher=slurm", "needs --tasks N"),
        ("--out=out --tasks=2 hydra.launcher.partition=cpu", "Add hydra/launcher=slurm"),
        ("--out=out --tasks=2 hydra/launcher=slurm hydra.launcher.nodes=2", "Raise --tasks"),
        ("--out=out --split=train", "Or add --dataset"),
        ("--out=out --revision=v1", "would do nothing without --dataset"),
        ("--out=out --dataset=lab/data", "or else --dataset"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        main([write_rows("in.jsonl", ROWS), "--tokenizer=bytes", *flags.split()])
    assert not Path("out").exists()


def test_a_dry_run_prints_the_array_and_writes_nothing(capsys):
    launcher = "hydra/launcher=slurm", "hydra.launcher.dry_run=true", "hydra.launcher.timeout_min=5"
    assert main([*files(), *SMALL, "--tokenizer=bytes", "--out=out", "--tasks=3", *launcher]) == 0
    script = capsys.readouterr().out
    assert all(f"#SBATCH --{flag}" in script for flag in ("array=0-2", "time=5", "cpus-per-task=1"))
    assert "gpu" not in script and not Path("out").exists()


def test_checksums_combine_as_zlib_computes_them():
    data = random.Random(0).randbytes(70_000)
    for cut in (0, 1, 4097, len(data)):
        first, second = zlib.crc32(data[:cut]), zlib.crc32(data[cut:])
        assert assemble.crc32_combine(first, second, len(data) - cut) == zlib.crc32(data)


def test_the_default_part_size_is_as_documented():
    sizes = [parts.default_part_size(total) >> 20 for total in (10**6, 10**8, 10**10, 4 * 10**12)]
    assert sizes == [4, 8, 128, 2048]
