"""Reading `metrics.jsonl` back, for a sweep's table and the report."""

import json
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.metrics.jsonl import read_curves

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
        (ROWS.replace(": 4", ": Infinity"), [np.nan, 3, 2], 0),
        ("", [], 0),
        (ROWS.replace(",", ".0,"), [4, 3, 2], 0),
    ],
)
def test_what_cannot_be_read_is_counted_and_the_rest_is_kept(content, losses, unread):
    curves = read_curves(write(content))
    np.testing.assert_array_equal(curves.values["loss"], losses)
    assert curves.unread_lines == unread


def test_the_last_complete_row_with_expert_load_is_kept():
    rows = [{"step": step, "expert_load": [[step, 0]]} for step in (1, 2, 3)]
    content = "".join(json.dumps(row) + "\n" for row in rows)
    assert read_curves(write(content[:-3])).load_row == rows[1]
