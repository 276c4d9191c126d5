"""Reading runs back, for the sweep's table and the report."""

import json
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.cli.main import main
from meshmoe.trainer.metrics.curves import read_curves
from meshmoe.trainer.report.runs import find_runs, read_runs
from meshmoe.trainer.report.thinning import thinned

ROWS = "".join(json.dumps({"step": step, "loss": 5 - step}) + "\n" for step in (1, 2, 3))


def write(content, folder="run"):
    Path(folder).mkdir()
    Path(folder, "metrics.jsonl").write_bytes(content.encode())
    return Path(folder)


@pytest.mark.parametrize(
    ("content", "losses", "unread"),
    [
        ("\ufeff" + ROWS.replace("\n", "\r\n") + "\n", [4, 3, 2], 0),
        (ROWS[:-4], [4, 3], 1),
        (ROWS + "\0" * 50, [4, 3, 2], 1),
        ('[1]\n{"loss": 1}\n{"step": 1, "loss": "x"}\n' + ROWS, [4, 3, 2], 3),
        (ROWS.replace(": 4", ": NaN").replace('"loss": 3', '"loss": null'), [np.nan] * 2 + [2], 0),
        ("", [], 0),
        (ROWS.replace(",", ".0,"), [4, 3, 2], 0),
    ],
)
def test_what_cannot_be_read_is_counted_and_the_rest_is_kept(content, losses, unread):
    curves = read_curves(write(content))
    np.testing.assert_array_equal(curves.values["loss"], losses)
    assert curves.unread_lines == unread


@pytest.mark.parametrize("length", [101, 1000, 12_347])
def test_thinning_keeps_the_ends_and_the_spikes(length):
    values = np.random.default_rng(0).normal(size=length)
    values[[3, 50, length - 2]] = -50, np.nan, 50
    steps, kept = thinned(np.arange(length), values, 100)
    assert len(steps) <= 102 and {0, 3, length - 2, length - 1} <= set(steps)
    np.testing.assert_array_equal(kept, values[steps])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing is not a folder"),
        ("empty", "no metrics.jsonl in or under empty"),
        ("run --out run/metrics.jsonl", "Give a file that ends in .html"),
        ("run --out run/metrics.jsonl/page.html", "Cannot write"),
    ],
)
def test_report_refuses(arguments, message, capsys):
    write(ROWS)
    Path("empty").mkdir()
    assert main(["report", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert Path("run/metrics.jsonl").read_text() == ROWS


def test_a_run_that_diverged_ranks_last_and_what_is_no_run_is_passed_over():
    write(ROWS + '{"step": 4, "loss": 1}\n{"step": 5, "loss": null}\n', "diverged")
    write(ROWS, "healthy")
    Path("queued").mkdir()
    Path("notes.txt").touch()
    folders, empty = find_runs(["diverged", "healthy", "notes.txt", "queued"])
    assert [run.name for run in read_runs(folders)] == ["healthy", "diverged"]
    assert empty == ["notes.txt", "queued"]
