"""What each axis spares a rank, and the effect of each of its keys."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.axes import held_bytes, saved_bytes
from meshmoe.models.kernels.postponed import Postponed
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.context import ring
from tests.helpers import CPU, small_job
from tests.trainer.parallel.test_axes import EP, ETP, PP, RING, TP, ULYSSES
from tests.trainer.parallel.trace import halves, only, trace_step


@pytest.mark.parametrize("axis", [RING, ULYSSES])
def test_context_axes_cut_the_saved_activations(ranks, axis):
    long = "train.seq_length=4096 train.global_batch_size=1"
    (alone,) = ranks(1, saved_bytes, small_job(long), CPU)
    assert max(ranks(4, saved_bytes, small_job(long, f"{axis}=4"), CPU)) <= 0.35 * alone


@pytest.mark.parametrize("layout", ["tp2_fsdp", "pp2_fsdp"])
def test_tensor_and_pipeline_halve_weights_and_optimizer_state(ranks, layout):
    (alone,) = ranks(1, held_bytes, small_job(), CPU)
    assert max(ranks(2, held_bytes, small_job(f"parallel={layout}"), CPU)) <= 0.6 * alone


def attended_blocks(job):
    """The keys held at each visit, and the pairs of a query and a key that it scores."""
    run, seen, attend = build(job, CPU), [], ring.attend

    def noting(q, k, v, mask, kernel):
        seen.append((k.shape[2], q.shape[2] * k.shape[2] // (1 + mask.causal)))
        return attend(q, k, v, mask, kernel)

    with mock.patch.object(ring, "attend", noting):
        run.stepper.backward(run.batches(1))
    return seen


def test_ring_ranks_do_equal_work_on_one_block_at_a_time(ranks):
    for visits in ranks(4, attended_blocks, small_job(f"{RING}=4 model.num_layers=1")):
        keys, pairs = zip(*visits, strict=True)
        assert max(keys) == 16 // 4 and pairs == (16 * 16 // 2 // 4 // 4,) * 4


def shapes_and_work(job):
    """Its weights' shapes, the positions that a norm sees, and its experts' multiplications."""
    run, positions, products = build(job, CPU), [], []
    model = run.stepper.model.stages[0].module
    layer, backend = model.layers["0"], model.layers["0"].moe.experts.backend

    def counted(tokens, routing, matrices):
        w_in = matrices[0]
        products.append(int(routing.num_pairs) * w_in[0].numel())
        return backend(tokens, routing, matrices)

    layer.moe.experts.backend = counted
    layer.ffn_norm.register_forward_pre_hook(lambda _, args: positions.append(args[0].shape[1]))
    run.stepper.backward(run.batches(1))
    shapes = {shard.name: shard.placement.module_shape for shard in run.stepper.model.shards}
    return shapes, positions, sum(products)


@pytest.mark.parametrize(("width", "experts"), [(4, 1), (2, 2), (1, 4)])
def test_tensor_ranks_compute_no_token_twice(ranks, width, experts):
    found = ranks(4, shapes_and_work, small_job(f"{TP}=4 {ETP}={width} {EP}={experts}"))
    assert found[0][0]["layers.0.moe.experts.w_in"] == (12 // experts, 2, 16 // width, 32)
    assert sum(products for _, _, products in found) == 24 * 16 * 2 * (2 * 16 * 32)


def test_the_tensor_plan_chooses_what_is_cut(ranks):
    def seen(overrides):
        shapes, positions, _ = ranks(2, shapes_and_work, small_job(f"{TP}=2", overrides))[0]
        attention = [shapes[f"layers.0.attention.{name}_proj.weight"] for name in "qo"]
        return attention, *positions, shapes["head.weight"][0]

    cut, whole = [(16, 32), (32, 16)], [(32, 32), (32, 32)]
    assert seen("model.vocab_size=257") == (cut, 8, 192)
    assert seen("model.vocab_size=257 model.make_vocab_size_divisible_by=1")[2] == 129
    assert seen("tp_plan.colwise_parallel=[] tp_plan.rowwise_parallel=[]") == (whole, 8, 128)
    assert seen("parallel.sequence_parallel=false") == (cut, 16, 128)
    assert seen("tp_plan.sequence_parallel=[]") == (cut, 16, 128)


def test_ulysses_trades_twice_a_layer(ranks):
    forward, _ = halves(ranks(2, trace_step, small_job(f"{ULYSSES}=2"))[0])
    assert len(only(forward, "alltoall_base")) == 2 * 2


def order_of_work(job):
    """F and B for each pass through layer 0, and W for its weights' gradients where put off."""
    run, order, take = build(job, CPU), [], Postponed.take
    stage = run.stepper.model.stages[0]

    def note_forward(module, args, out):
        order.append("F")
        out.register_hook(lambda _: order.append("B"))

    def noting_take(postponed):
        waiting, finish = len(postponed._waiting), take(postponed)
        return lambda: (order.append("W" * bool(waiting)), finish())

    next(iter(stage.module.layers.values())).register_forward_hook(note_forward)
    with mock.patch.object(Postponed, "take", noting_take):
        run.stepper.backward(run.batches(1))
    return "".join(order)


def test_each_schedule_has_its_own_order(ranks):
    def orders(schedule):
        job = small_job(f"{PP}=2 parallel.pipeline_schedule={schedule} train.micro_batch_size=6")
        return ranks(2, order_of_work, job)

    assert orders("gpipe") == ["FFFFBBBB"] * 2
    assert orders("1f1b") == ["FFBFBFBB", "FBFBFBFB"]
    last = orders("zero_bubble")[1]
    assert last.count("W") == 4 and last.startswith("FBFB")


def axes_as_seen(job):
    meshes, found = build(job, CPU).stepper.model.meshes, {}
    for name in (axis for view in job.layout.views.values() for axis in view):
        axis = meshes[name]
        heard = [torch.zeros(1) for _ in range(axis.size)]
        dist.all_gather(heard, torch.tensor([float(dist.get_rank())]), group=axis.group)
        assert [int(rank) for rank in heard] == axis.members
        found[name] = axis.rank, axis.members
    return found


def test_the_mesh_answers_for_every_axis(ranks):
    found = ranks(8, axes_as_seen, small_job(f"{PP}=2 {RING}=2 {TP}=2 {EP}=2 {ETP}=2"))[6]
    alone = ("data", "ulysses", "replicate", "expert_replicate", "expert_fsdp")
    assert found == {
        "pipeline": (1, [2, 6]),
        **dict.fromkeys(("ring", "fsdp", "expert"), (1, [4, 6])),
        **dict.fromkeys(("tensor", "expert_tensor"), (0, [6, 7])),
        **dict.fromkeys(alone, (0, [6])),
    }
