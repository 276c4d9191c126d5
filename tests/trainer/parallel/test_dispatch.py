"""The dispatchers alone: their results, their traffic, their waits and their overlap."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.dispatch import RECIPE, measure
from meshmoe.models.kernels import groups
from meshmoe.models.moe.backends import Matrices, Routing, fused, reference
from meshmoe.trainer.parallel.expert import transfer
from meshmoe.trainer.parallel.expert.apply import build_dispatcher
from meshmoe.trainer.parallel.mesh import Axis
from tests.helpers import CPU, assert_within_bounds, small_job
from tests.trainer.parallel.trace import only, trace_step

PLANS = ["ep_plan=alltoall", "ep_plan=allgather", "ep_plan=mc2 ep_plan.num_chunks=3"]
EXPERTS = 6


def world_axis():
    return Axis(dist.get_rank(), dist.get_world_size(), dist.group.WORLD)


def inputs(tokens_by_rank, reach):
    """Every rank's, alike on all. Ids come from the first `reach` experts, and some are dropped."""
    torch.manual_seed(0)
    count = sum(tokens_by_rank)
    ids = torch.rand(count, reach + 1).argsort()[:, :2] - 1
    shapes = {
        "x": (count, 8),
        "weights": (count, 2),
        "w_in": (EXPERTS, 2, 4, 8),
        "w_out": (EXPERTS, 8, 4),
    }
    return ids, {name: torch.randn(shape) for name, shape in shapes.items()}, torch.randn(count, 8)


def run(function, ids, tensors, upstream):
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    x, weights, w_in, w_out = leaves.values()
    out = function(x, Routing(ids, weights, None), Matrices(w_in, w_out, "silu"))
    out.backward(upstream)
    return {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}


def against_one_process(config, tokens_by_rank, reach):
    axis = world_axis()

    def own(name, tensor):
        return tensor.split(EXPERTS // axis.size if "w_" in name else tokens_by_rank)[axis.rank]

    ids, tensors, upstream = inputs(tokens_by_rank, reach)
    expected = run(lambda *args: reference(*args) + args[0].sin(), ids, tensors, upstream)
    dispatch = build_dispatcher(config, axis)
    mine = {name: own(name, tensor) for name, tensor in tensors.items()}
    actual = run(
        lambda *args: dispatch(*args, fused, torch.sin), own("", ids), mine, own("", upstream)
    )
    assert_within_bounds(actual, {name: own(name, tensor) for name, tensor in expected.items()})
    return True


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("tokens_by_rank", "reach"),
    [([9, 9, 9], 6), ([20, 1, 7], 6), ([0, 5, 2], 6), ([4, 0, 9], 2), ([0, 0, 0], 6)],
)
def test_uneven_and_empty_splits(ranks, plan, tokens_by_rank, reach):
    assert all(ranks(3, against_one_process, small_job(plan).config, tokens_by_rank, reach))


def count_host_syncs(config):
    """The calls that make a host wait for its accelerator, whatever this device does with them."""
    ids, tensors, upstream = inputs([12], EXPERTS)
    tensors |= {name: tensors[name][:3] for name in ("w_in", "w_out")}
    dispatch = build_dispatcher(config, world_axis())
    copies, tolist = [], torch.Tensor.tolist
    noting = mock.patch.object(
        torch.Tensor, "tolist", lambda t: copies.append("tolist") or tolist(t)
    )
    accelerators_path = mock.patch.object(groups, "in_blocks", lambda device: False)
    with torch.profiler.profile() as profiler, noting, accelerators_path:
        run(lambda *args: dispatch(*args, fused, None), ids, tensors, upstream)
    waits = ("aten::item", "aten::nonzero", "aten::bincount", "aten::masked_select")
    # A kernel's own reads, as in the CPU's grouped product, are not the dispatcher's.
    outermost = [
        e for e in profiler.events() if not (e.cpu_parent and "aten::" in e.cpu_parent.name)
    ]
    return copies + [e.name for e in outermost if e.name in waits]


@pytest.mark.parametrize("plan", PLANS)
def test_one_host_sync_for_both_passes(ranks, plan):
    assert ranks(2, count_host_syncs, small_job(plan).config) == [["tolist"]] * 2


def test_each_dispatcher_uses_its_own_collectives(ranks):
    def calls(plan):
        events = ranks(
            2, trace_step, small_job("parallel=ddp parallel.expert_parallel_size=2", plan)
        )
        kinds = "alltoall_base", "allgather_base", "reduce_scatter_base"
        return [len(only(events[0], kind)) // 2 for kind in kinds]  # in each of 2 layers

    assert [calls(plan) for plan in PLANS] == [[1 + 6, 0, 0], [0, 1 + 3, 3], [1 + 3 * 6, 0, 0]]


def test_a_token_travels_once_to_a_rank(ranks):
    job = small_job(*RECIPE, "model.hidden_size=256 precision=bf16 train.seq_length=64")
    assert 0.24 < ranks(2, measure, job, CPU)[0].bytes_share <= 0.3


def transfers_open_during_work(config):
    """How many transfers are under way as each piece of work runs, forward and then backward."""
    under_way, seen = set(), []
    start, land = transfer._Flight.start, transfer._Flight.land

    def noting(name, function):
        def work(*args):
            seen.append((name, len(under_way)))
            out = function(*args)
            out.register_hook(lambda _: seen.append((name, len(under_way))))
            return out

        return work

    ids, tensors, upstream = inputs([12], EXPERTS)
    tensors |= {name: tensors[name][:3] for name in ("w_in", "w_out")}
    dispatch = build_dispatcher(config, world_axis())
    work = noting("experts", fused), noting("shared", torch.sin)
    with mock.patch.multiple(
        transfer._Flight,
        start=lambda flight, *args: under_way.add(flight) or start(flight, *args),
        land=lambda flight: under_way.remove(flight) or land(flight),
    ):
        run(lambda *args: dispatch(*args, *work), ids, tensors, upstream)
    return seen


@pytest.mark.parametrize("plan", PLANS)
def test_what_runs_while_tokens_travel(ranks, plan):
    seen = ranks(2, transfers_open_during_work, small_job(plan).config)[0]
    assert [bool(count) for name, count in seen if name == "shared"] == [True, True]
    experts = [bool(count) for name, count in seen if name == "experts"]
    assert experts == ([True] * 6 if "mc2" in plan else [False] * 2)


def test_a_profile_shows_the_overlap(ranks):
    shape = [*RECIPE, "model.hidden_size=256 model.moe.num_experts=16 ep_plan=mc2"]
    results = ranks(2, measure, small_job(*shape, "ep_plan.num_chunks=4"), CPU)
    for phase in ("forward", "backward"):
        assert max(result.overlap[phase] for result in results) > 0
