"""What `meshmoe report` reads, refuses and draws. tests/browser looks at the page itself."""

from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.cli.main import main
from meshmoe.trainer.report.figures import downsample, rank_load_map
from meshmoe.trainer.report.page import render
from meshmoe.trainer.report.runs import find_runs, read_runs
from tests.trainer.metrics.test_jsonl import ROWS, write


@pytest.mark.parametrize("length", [101, 1000, 12_347])
def test_downsampling_keeps_the_ends_and_the_spikes(length):
    values = np.random.default_rng(0).normal(size=length)
    values[[3, 50, length - 2]] = -50, np.nan, 50
    steps, kept = downsample(np.arange(length), values, 100)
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


def test_a_run_that_diverged_ranks_last_and_other_paths_are_skipped():
    write(ROWS + '{"step": 4, "loss": 1}\n{"step": 5, "loss": null}\n', "diverged")
    write(ROWS, "healthy")
    Path("queued").mkdir()
    Path("notes.txt").touch()
    folders, empty = find_runs(["diverged", "healthy", "notes.txt", "queued"])
    assert [run.name for run in read_runs(folders)] == ["healthy", "diverged"]
    assert empty == ["notes.txt", "queued"]


@pytest.mark.parametrize(("slots", "expected"), [(0, [1.5, 0.5]), (1, [1, 1])])
def test_the_load_is_drawn_by_rank(slots, expected):
    write('{"step": 1, "loss": 1, "expert_load": [[50, 25, 15, 10]]}\n')
    parallel = "parallel: {world_size: 4, expert_parallel_size: 2}"
    Path("run/config.yaml").write_text(f"{parallel}\nep_plan: {{redundant_experts: {slots}}}")
    (run,) = read_runs([Path("run")])
    assert rank_load_map(run).data[0].z.tolist() == [expected]
    assert 'id="ranks-0"' in render([run])
