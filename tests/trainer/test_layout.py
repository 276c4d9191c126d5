import numpy as np
import pytest

from tests.helpers import small_job
from trainer.layout import Layout, Sizes, resolve_layout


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
    layout = Layout(24, 6, 3, 4)
    for view in layout.views.values():
        grid = np.arange(24).reshape(*view.values())
        for dim, axis in enumerate(view):
            for line in np.moveaxis(grid, dim, -1).reshape(-1, view[axis]).tolist():
                assert [layout.members(axis, rank) for rank in line] == [line] * len(line)
                assert [layout.coordinate(axis, rank) for rank in line] == list(range(len(line)))
