"""Files as people save them give the clean file's tokens, or a message that names the cause."""

import csv
import gzip
import io
import json
import time
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from meshmoe.trainer.data.prepare import json_stream
from meshmoe.trainer.data.prepare.batches import read_batches
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.errors import UserError
from tests.trainer.data.prepare.helpers import as_bytes, prepare, write_rows

TEXTS = ['Où est, "la"; plume?', "two\nlines\n\nand a gap", "007", "1.50", "NA", "null", " a\tb "]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text"), **style):
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n", **style)
    writer.writerows([header, *([*row.values()][-len(header) :] for row in ROWS)])
    return out.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out := io.BytesIO(), 3)
    return out.getvalue()


CLEAN = {
    "a.jsonl": LINES,
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "a.csv": table(),
    "a.tsv": table("\t"),
}
SAVED = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "letter case": lambda text: text.replace("text", "TEXT").encode(),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text[:20].encode()) + gzip.compress(text[20:].encode()),
    "zstd": lambda text: pyarrow.compress(text.encode("utf-16"), "zstd", asbytes=True),
}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_rows_are_the_same_however_they_were_saved(name, how):
    suffix = {"gzip": ".gz", "zstd": ".zst"}.get(how, "")
    assert prepare(write(name + suffix, SAVED[how](CLEAN[name]))) == as_bytes(TEXTS)


@pytest.mark.parametrize("how", SAVED)
def test_a_text_file_is_the_same_however_it_was_saved(how):
    assert prepare(write("a.txt", SAVED[how](" Où\n\nest\n \n"))) == as_bytes([" Où\n\nest\n"])


FORMS = {
    "a.parquet": parquet(ROWS),
    "parquet-with-no-suffix": parquet([{"Content": text} for text in TEXTS]),
    "semicolons.csv": table(";"),
    "sep.csv": "sep=;\n" + table(";"),
    "tabs.CSV": table("\t"),
    "title.csv": "Reviews, 2024\n\n" + table(),
    "padded-title.csv": "Reviews;\n;\n" + table(";") + ";\n",
    "title-is-text.csv": "Text\n" + table(),
    "wide-title.csv": "Exported by,the shop\n" + table(),
    "times.parquet": parquet(
        [row | {"at": pyarrow.scalar(2**62, pyarrow.timestamp("us"))} for row in ROWS]
    ),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "one-column.csv": table(header=["text"]),
    "one-column-semicolons.csv": table(";", header=["text"]),
    "spaces.csv": table(header=["id", " Text "]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "').replace('"text"', "text"),
    "only-words.csv": table(header=["id", "review"]),
    "header-again.csv": table() + "id,text\n",
    "lines.json": LINES,
    "lines": LINES,
    "one-line.json": json.dumps(ROWS),
    "strings.json": json.dumps(TEXTS, indent=1),
    "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50"),
    "numbers.json": json.dumps(ROWS).replace('"1.50"', "1.50"),
    "joined.json": json.dumps(ROWS[:2]) + json.dumps(ROWS[2:-1]) + json.dumps(ROWS[-1]),
    "only-words.jsonl": LINES.replace('"text"', '"story"'),
    "joined.jsonl": LINES.replace("}\n{", "}\n\ufeff{"),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms_give_the_same_documents(name):
    assert prepare(write(name, FORMS[name])) == as_bytes(TEXTS)


@pytest.mark.parametrize("block", [1, 7, 50])
def test_an_array_is_read_across_blocks(monkeypatch, block):
    monkeypatch.setattr(json_stream, "BLOCK_CHARACTERS", block)
    texts = [*TEXTS, "😀 한", r"\ud83d is an escape", "\\😀", "NaN", "\\NaN"]
    rows = [{"score": float("nan"), "text": text} for text in texts]
    assert prepare(write("a.json", json.dumps(rows))) == as_bytes(texts)


@pytest.mark.parametrize("block", [1, 2, 3, 5])
def test_a_bare_number_stays_as_typed_across_blocks(monkeypatch, block):
    monkeypatch.setattr(json_stream, "BLOCK_CHARACTERS", block)
    numbers = ["1.50", "12.5e-07", "-0", "1" * 5000]
    assert prepare(write("a.json", f"[{', '.join(numbers)}]")) == as_bytes(numbers)


def test_an_array_takes_the_same_memory_at_ten_times_the_size():
    peaks, row = [], json.dumps({"text": "word " * 2000})
    for count in (200, 2000):
        path = Path(write("a.json", f"[{','.join([row] * count)}]"))
        tracemalloc.start()
        assert sum(len(batch.rows) for batch in read_batches(path, Options("bytes"))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--split line", ["a", "b", "c"]), ("--split paragraph", ["a\nb", "c"])],
)
def test_a_text_file_can_be_split(flags, expected):
    assert prepare(write("a.txt", "a\nb\n \n\nc"), *flags.split()) == as_bytes(expected)


@pytest.mark.parametrize("first", ["7", "seven"])
def test_a_cell_that_spells_a_usual_name_is_no_header(first):
    reviews = [f"A review, number {n}." for n in range(20)]
    rows = [f'{first},"{text}",image' for text in reviews]
    reviews[5], rows[5] = "Good film", f"{first},Good film,text"
    assert prepare(write("a.csv", "\n".join(["id,review,kind", *rows]))) == as_bytes(reviews)


def test_flags_resolve_what_a_file_leaves_ambiguous():
    write_rows("a.jsonl", [{"text": "no", "meta": {"Body": "yes"}}])
    assert prepare("a.jsonl", "--field=META.body") == as_bytes(["yes"])
    write("a.tsv", 'id\ttext\n1\t"Stop," he said\n')
    assert prepare("a.tsv", "--plain-quotes", out="2") == as_bytes(['"Stop," he said'])
    assert prepare("a.tsv", "--format=text", out="3") == as_bytes([Path("a.tsv").read_text()])


def test_folders_and_globs_are_read_in_order_and_once(capsys):
    for name in ("in/b/1.jsonl", "in/a.jsonl", "in/.hidden.jsonl", "more/c.jsonl"):
        write(name, json.dumps({"text": name}))
    write("in/README.md", "# A data set")
    expected = as_bytes(["more/c.jsonl", "in/a.jsonl", "in/b/1.jsonl"])
    for _ in range(2):  # the second time, its own output is among the inputs
        assert prepare("m*/**/*.jsonl", "in", "in/a.jsonl", out="in/out") == expected
    printed = capsys.readouterr().out
    assert "not read as data: in/README.md" in printed and "already prepared" in printed


GOOD = '{"text": "a"}\n'
BROKEN = {
    "cut.jsonl": (GOOD + '\n{"text": "b\n' + GOOD, "line 3 is not valid JSON"),
    "first.jsonl": ('{"text" 1}\n' + GOOD * 2, "line 1 is not valid JSON"),
    "field.jsonl": (GOOD + '{"txt": "b"}\n' + GOOD, "line 2 has no 'text', only txt"),
    "list.jsonl": (GOOD + '{"text": [1]}\n' + GOOD, "line 2 has a list where"),
    "bare.jsonl": (GOOD + "5\n" + GOOD, "line 2 is not an object"),
    "latin.jsonl": (f'{GOOD}{{"text": "é"}}\n{GOOD}'.encode("latin-1"), "line 2 is not UTF-8"),
    "half.jsonl": (GOOD + '{"text": "\\ud83d"}\n' + GOOD, "line 2 is not UTF-8"),
    "long.jsonl": (GOOD + json.dumps({"text": "b" * 99}) + "\n" + GOOD, "line 2 holds .* than 50"),
    "field.json": (f'[\n{GOOD},\n{{"b": 1}},{GOOD}]', "line 4 has no 'text'"),
    "latin.json": (f'[{GOOD},{{"text": "é"}},{GOOD}]'.encode("latin-1"), "line 2 is not UTF-8"),
    "half.json": (f'[{GOOD},{{"text": "\\ud83d\\u0041"}},{GOOD}]', "line 2 is not UTF-8"),
    "long.json": (json.dumps([{"text": t} for t in ("a", "b" * 99, "a")]), "line 1 holds a doc"),
    "cells.csv": ('id,text\n"1\n1",a\n2,b,c\n3,a\n', "line 4 has 3 cells, and the header has 2"),
    "few.csv": ("id,text\n1,a\n2\n3,a\n", "line 3 has 1 of the header's 2"),
    "quote.tsv": ('id\ttext\n1\ta\n2\t"b" c\n3\ta\n', "line 3 has a quote .* --plain-quotes"),
    "open.csv": ('id,text\n1,"b\n2,a\n3,a\n', "line 2 has a quote"),
    "opened.csv": ('id,text\n1,"b\n2,a\n3,"a"\n', "line 2 has a quote"),
    "log.jsonl": ("[2024] started\n" + GOOD * 2, "line 1 is not valid JSON"),
    "long.parquet": (parquet([{"text": t} for t in ("a", "b" * 99, "a")]), "row 2 holds a doc"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_row_is_named_or_skipped_and_counted(name, capsys):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"(?s)^{name}, {message}.*--skip-bad"):
        prepare(write(name, content), "--max-document-size=50")
    assert prepare(name, "--max-document-size=50", "--skip-bad") == as_bytes("aa")
    out, errors = capsys.readouterr()
    assert "skipped  1 rows: 0 empty, 1 bad" in out and f"skipped: {name}" in errors


REFUSED = {
    "two.jsonl": ('{"q": "a b", "a": "c d"}', "fields q, a, and it is not clear"),
    "two.csv": ("id,Text,TEXT\n1,a,b\n", "both 'Text' and 'TEXT'"),
    "twice.csv": ("text,text\na,b\n", "two columns named 'text'"),
    "headless.csv": ("1,Hello there my friend.\n2,So long and goodbye.\n", "has no header"),
    "short.csv": ("good film,positive\nA fine one.,positive\n", "may be a header, a title or"),
    "column.csv": ("My export\nreview\nIt was fine.\n", "may be a header, a title or data"),
    "titled.csv": ("Exported by,the shop\n" + table(header=["id", "review"]), "may be a header"),
    "wrapped.json": (json.dumps({"about": "My set", "data": ROWS}), "rows inside 'data'"),
    "pair.jsonl": ('{"question": "Add up", "answer": "Two"}', "it is not clear"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-40], r"line 2\d is not valid JSON: it ends early"),
    "colon.json": (f'[{GOOD},{{"text" "{"é" * 40}"}}]', "line 2 is not valid JSON: Expecting"),
    "deep.json": ("[" * 100_000, "line 1 is nested too deeply"),
    "open.json": (json.dumps(ROWS)[:-1], "it ends early"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
    "cut.parquet": (parquet(ROWS)[:-20], "not a complete Parquet file"),
    "unmarked.csv": (table().encode("utf-16-le"), "UTF-16 with no byte-order mark"),
    "latin.txt": ("a\nb\né".encode("latin-1"), "line 3 is not UTF-8"),
    "a.xlsx": (b"PK\x03\x04\0", "zip or Excel"),
    "empty.jsonl": ("", "no document"),
    "blank.csv": ("id,text\n1,\n", "1 rows are empty"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_named(name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message) as caught:
        prepare(write(name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_an_endless_document_is_refused_quickly(name):
    start = {"a.json": '[{"text": "', "a.csv": 'id,text\n1,"'}.get(name, '{"text": "')
    with Path(write(name, start + "word " * 2000)).open("ab") as file:
        file.truncate(10**11)
    started = time.monotonic()
    with pytest.raises(UserError, match=r"line \d holds a document of more than 16,000,000"):
        prepare(name)
    assert time.monotonic() - started < 10
