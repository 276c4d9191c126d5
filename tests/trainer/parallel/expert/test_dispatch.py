"""The dispatchers alone: their results, communication, host syncs and overlap."""

from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.dispatch import RECIPE, measure
from meshmoe.models.kernels import rehearsal
from meshmoe.models.moe.backends import Matrices, Routing, fused, reference
from meshmoe.trainer.parallel.expert import async_collective, hop
from meshmoe.trainer.parallel.expert.apply import build_dispatcher
from tests.helpers import CPU, assert_within_bounds, small_job
from tests.trainer.parallel.expert.helpers import (
    EXPERTS,
    dispatch_inputs,
    expert_meshes,
    forward_and_backward,
)
from tests.trainer.parallel.trace import only, trace_step

PLANS = ["ep_plan=alltoall", "ep_plan=allgather", "ep_plan=mc2 ep_plan.num_chunks=3"]


def against_one_process(config, tokens_by_rank, used_experts):
    meshes = expert_meshes(2)
    axis = meshes["expert"]

    def local(name, tensor):
        return tensor.split(EXPERTS // axis.size if "w_" in name else tokens_by_rank)[axis.rank]

    ids, tensors, grad_out = dispatch_inputs(tokens_by_rank, used_experts)
    expected = forward_and_backward(
        lambda *args: reference(*args) + args[0].sin(), ids, tensors, grad_out
    )
    dispatch = build_dispatcher(config, meshes)
    local_tensors = {name: local(name, tensor) for name, tensor in tensors.items()}
    actual = forward_and_backward(
        lambda *args: dispatch(*args, fused, torch.sin),
        local("", ids),
        local_tensors,
        local("", grad_out),
    )
    assert_within_bounds(actual, {name: local(name, tensor) for name, tensor in expected.items()})
    return True


@pytest.mark.parametrize("plan", [*PLANS, *(f"{one} ep_plan.redundant_experts=1" for one in PLANS)])
@pytest.mark.parametrize(
    ("tokens_by_rank", "used_experts"),
    [([9, 9, 9], 6), ([20, 1, 7], 6), ([0, 5, 2], 6), ([4, 0, 9], 2), ([0, 0, 0], 6)],
)
def test_uneven_and_empty_splits(ranks, plan, tokens_by_rank, used_experts):
    assert all(ranks(3, against_one_process, small_job(plan).config, tokens_by_rank, used_experts))


@pytest.mark.slow
@pytest.mark.parametrize("tokens_by_rank", [[9] * 6, [20, 0, 7, 0, 0, 3], [0] * 6])
@pytest.mark.parametrize(("used_experts", "slots"), [(6, 0), (2, 0), (3, 1)])
def test_three_nodes_of_two_ranks(ranks, tokens_by_rank, used_experts, slots):
    config = small_job(f"ep_plan=hierarchical ep_plan.redundant_experts={slots}").config
    assert all(ranks(6, against_one_process, config, tokens_by_rank, used_experts))


def rows_to_the_other_node(config):
    """Return the rows that leave this node, and the tokens that have an expert on the other."""
    meshes, rows, all_to_all = expert_meshes(2), [], hop.all_to_all
    node, ids = meshes.rank // 2, torch.rand(64, 8).argsort()[:, :3]

    def recording(axis, sent, received, tensor):
        if tensor.shape[1] == 5:
            rows.extend(n for n, peer in zip(sent, axis.members, strict=True) if peer // 2 != node)
        return all_to_all(axis, sent, received, tensor)

    matrices = Matrices(torch.ones(2, 2, 4, 5), torch.ones(2, 5, 4), "silu")
    inputs = torch.ones(64, 5), Routing(ids, torch.ones(64, 3), None), matrices, fused, None
    with mock.patch.object(hop, "all_to_all", recording):
        build_dispatcher(config, meshes)(*inputs)
    return sum(rows), int((ids // 4 != node).any(1).sum())


def test_a_token_crosses_the_network_once_each_way(ranks):
    flat, two_level = (
        np.sum(ranks(4, rows_to_the_other_node, small_job(f"ep_plan={name}").config), 0)
        for name in ("alltoall", "hierarchical")
    )
    assert two_level[0] == 2 * two_level[1] and flat[0] > 2.5 * flat[1]


def count_host_syncs(config):
    """Return the calls that would make the host wait for a GPU."""
    ids, tensors, grad_out = dispatch_inputs([12], EXPERTS)
    tensors |= {name: tensors[name][:3] for name in ("w_in", "w_out")}
    dispatch = build_dispatcher(config, expert_meshes())
    copies, tolist = [], torch.Tensor.tolist
    recording = mock.patch.object(
        torch.Tensor, "tolist", lambda t: copies.append("tolist") or tolist(t)
    )
    accelerators_path = mock.patch.object(rehearsal, "takes_cpu_path", lambda device: False)
    with torch.profiler.profile() as profiler, recording, accelerators_path:
        forward_and_backward(lambda *args: dispatch(*args, fused, None), ids, tensors, grad_out)
    waits = ("aten::item", "aten::nonzero", "aten::bincount", "aten::masked_select")
    # Reads inside a kernel, as in the CPU's grouped GEMM, are not the dispatcher's.
    outermost = [
        e for e in profiler.events() if not (e.cpu_parent and "aten::" in e.cpu_parent.name)
    ]
    return copies + [e.name for e in outermost if e.name in waits]


@pytest.mark.parametrize("plan", PLANS)
def test_one_host_sync_for_both_passes(ranks, plan):
    assert ranks(2, count_host_syncs, small_job(plan).config) == [["tolist"]] * 2


@pytest.mark.slow
def test_each_dispatcher_uses_its_own_collectives(ranks):
    def calls(plan):
        events = ranks(
            2, trace_step, small_job("parallel=ddp parallel.expert_parallel_size=2", plan)
        )
        kinds = "alltoall_base", "allgather_base", "reduce_scatter_base"
        return [len(only(events[0], kind)) // 2 for kind in kinds]  # in each of 2 layers

    assert [calls(plan) for plan in PLANS] == [[1 + 6, 0, 0], [0, 1 + 3, 3], [1 + 3 * 6, 0, 0]]


@pytest.mark.slow
def test_a_token_is_sent_to_a_rank_only_once(ranks):
    job = small_job(*RECIPE, "model.hidden_size=256 precision=bf16 train.seq_length=64")
    assert 0.24 < ranks(2, measure, job, CPU)[0].relative_bytes <= 0.3


def pending_collectives(config):
    """Count the collectives in progress as each computation runs, forward and then backward."""
    in_progress, seen = set(), []
    start, wait = async_collective._Pending.start, async_collective._Pending.wait

    def recording(name, function):
        def work(*args):
            seen.append((name, len(in_progress)))
            out = function(*args)
            out.register_hook(lambda _: seen.append((name, len(in_progress))))
            return out

        return work

    ids, tensors, grad_out = dispatch_inputs([12], EXPERTS)
    tensors |= {name: tensors[name][:3] for name in ("w_in", "w_out")}
    dispatch = build_dispatcher(config, expert_meshes())
    work = recording("experts", fused), recording("shared", torch.sin)
    with mock.patch.multiple(
        async_collective._Pending,
        start=lambda pending, *args: in_progress.add(pending) or start(pending, *args),
        wait=lambda pending: in_progress.remove(pending) or wait(pending),
    ):
        forward_and_backward(lambda *args: dispatch(*args, *work), ids, tensors, grad_out)
    return seen


@pytest.mark.parametrize("plan", PLANS)
def test_which_computation_overlaps_with_communication(ranks, plan):
    seen = ranks(2, pending_collectives, small_job(plan).config)[0]
    assert [bool(count) for name, count in seen if name == "shared"] == [True, True]
    experts = [bool(count) for name, count in seen if name == "experts"]
    assert experts == ([True] * 6 if "mc2" in plan else [False] * 2)


@pytest.mark.slow
def test_a_profile_shows_the_overlap(ranks):
    shape = [*RECIPE, "model.hidden_size=256 model.moe.num_experts=16 ep_plan=mc2"]
    results = ranks(2, measure, small_job(*shape, "ep_plan.num_chunks=4"), CPU)
    for phase in ("forward", "backward"):
        assert max(result.overlap[phase] for result in results) > 0
