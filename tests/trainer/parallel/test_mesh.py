"""The process groups of a layout."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.mesh import link_colour, link_colours
from tests.helpers import CPU, small_job
from tests.trainer.parallel.helpers import EP, ETP, PP, RING, TP


def ranks_and_members(job):
    meshes, found = build(job, CPU).stepper.model.meshes, {}
    for name in (axis for view in job.layout.views.values() for axis in view):
        axis = meshes[name]
        gathered = [torch.zeros(1) for _ in range(axis.size)]
        dist.all_gather(gathered, torch.tensor([float(dist.get_rank())]), group=axis.group)
        assert [int(rank) for rank in gathered] == axis.members
        found[name] = axis.rank, axis.members
    return found


@pytest.mark.slow
def test_every_axis_has_a_process_group(ranks):
    found = ranks(8, ranks_and_members, small_job(f"{PP}=2 {RING}=2 {TP}=2 {EP}=2 {ETP}=2"))[6]
    of_size_one = ("data", "ulysses", "replicate", "expert_replicate", "expert_fsdp")
    assert found == {
        "pipeline": (1, [2, 6]),
        **dict.fromkeys(("ring", "fsdp", "expert"), (1, [4, 6])),
        **dict.fromkeys(("tensor", "expert_tensor"), (0, [6, 7])),
        **dict.fromkeys(of_size_one, (0, [6])),
    }


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8])
def test_a_ranks_links_each_have_a_group(size):
    for rank in range(size):
        peers = {(rank + 1) % size, (rank - 1) % size}
        links = [link for peer in peers for link in ((rank, peer), (peer, rank))]
        colours = {link_colour(*link, size) for link in links}
        assert len(colours) == len(links) and colours <= {*link_colours(size)}


def wait_for_a_late_rank(job):
    with mock.patch("meshmoe.trainer.engine.build.SECONDS_TO_REPORT", 0):
        meshes = build(job, CPU).stepper.model.meshes
    members = dist.get_process_group_ranks(meshes["expert"].group)
    assert members == job.layout.members("expert", dist.get_rank())
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), group=meshes["expert"].group)
    time.sleep(60)


def test_timeout_holds_on_a_subgroup(ranks):
    job = small_job("parallel.world_size=4 parallel=ep2_fsdp parallel.timeout_seconds=1")
    with pytest.raises(pytest.fail.Exception, match="Timed out waiting 1000ms"):
        ranks(4, wait_for_a_late_rank, job, timeout=30)
