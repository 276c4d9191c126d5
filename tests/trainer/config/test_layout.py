"""Rank arithmetic: how open sizes are resolved, and which ranks form each group."""

import numpy as np
import pytest

from meshmoe.trainer.config.layout import Layout, Sizes, resolve_layout
from meshmoe.trainer.metrics.summary import describe_run
from meshmoe.trainer.run.preflight import Allocation, prepare_job
from tests.helpers import SMALL, compose, small_job


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", Layout(1, 1, 1, 1)),
        ("parallel=ep4_fsdp", Layout(4, 4, 4, 1)),
        ("parallel=ep2_fsdp parallel.world_size=6", Layout(6, 6, 2, 3)),
        ("parallel=ddp parallel.world_size=3", Layout(3, 1, 1, 1)),
        ("parallel=hsdp", Layout(4, 2, 1, 2)),
        ("parallel=hsdp parallel.world_size=6", Layout(6, 3, 1, 3)),
        ("parallel.data_parallel_size=2", Layout(2, 2, 1, 2)),
        (
            "parallel.fully_shard_parallel_size=2 parallel.expert_parallel_size=3",
            Layout(6, 2, 3, 2),
        ),
    ],
)
def test_open_sizes_take_the_ranks_that_remain(overrides, expected):
    assert small_job(overrides).layout == expected


def test_node_means_one_node_of_several():
    layout = resolve_layout(32, 8, Sizes(fsdp="node", expert=2, expert_fsdp="node"))
    assert layout == Layout(32, 8, 2, 4)


def test_rank_arithmetic_is_that_of_a_grid():
    layout = Layout(96, 3, 3, 4, expert_tensor=2, tensor=2, ulysses=2, ring=3, pipeline=2)
    for view in layout.views.values():
        grid = np.arange(96).reshape(*view.values())
        for dim, axis in enumerate(view):
            for line in np.moveaxis(grid, dim, -1).reshape(-1, view[axis]).tolist():
                assert [layout.members(axis, rank) for rank in line] == [line] * len(line)
                assert [layout.coordinate(axis, rank) for rank in line] == list(range(len(line)))


@pytest.mark.parametrize(
    ("nodes", "line"),
    [
        (1, "one, so no axis crosses the network"),
        (2, "of 4 ranks, crossed by the axes pipeline"),
        (4, "of 2 ranks, crossed by the axes pipeline, data, fsdp, expert"),
    ],
)
def test_the_summary_says_which_axes_cross_nodes(nodes, line):
    config = compose(*SMALL, "parallel=pp2_tp2_ep4_fsdp")
    job = prepare_job(config, allocation=Allocation(nodes, 8 // nodes, "cpu"))
    lines = [text.strip() for text in describe_run(job, (1, 1), {}, []).splitlines()]
    assert f"nodes    {line}" in lines and "pipeline 1 | layers.1 + head |" in lines
