"""What tensor parallelism shards, and that it repeats no work."""

import pytest

from meshmoe.trainer.engine.build import build
from tests.helpers import CPU, small_job
from tests.trainer.parallel.helpers import EP, ETP, TP


def shapes_and_work(job):
    """Return the local weight shapes, the positions that a norm sees, and the experts' MACs."""
    run, positions, macs = build(job, CPU), [], []
    model = run.stepper.model.stages[0].module
    layer, backend = model.layers["0"], model.layers["0"].moe.experts.backend

    def counted(tokens, routing, matrices):
        w_in = matrices[0]
        macs.append(int(routing.num_pairs) * w_in[0].numel())
        return backend(tokens, routing, matrices)

    layer.moe.experts.backend = counted
    layer.ffn_norm.register_forward_pre_hook(lambda _, args: positions.append(args[0].shape[1]))
    run.stepper.backward(run.batches(1))
    shapes = {shard.name: shard.placement.module_shape for shard in run.stepper.model.shards}
    return shapes, positions, sum(macs)


@pytest.mark.parametrize(("width", "experts"), [(4, 1), (2, 2), (1, 4)])
def test_tensor_ranks_compute_no_token_twice(ranks, width, experts):
    found = ranks(4, shapes_and_work, small_job(f"{TP}=4 {ETP}={width} {EP}={experts}"))
    assert found[0][0]["layers.0.moe.experts.w_in"] == (12 // experts, 2, 16 // width, 32)
    assert sum(macs for _, _, macs in found) == 24 * 16 * 2 * (2 * 16 * 32)


def test_the_tensor_plan_chooses_what_is_sharded(ranks):
    def seen(overrides):
        shapes, positions, _ = ranks(2, shapes_and_work, small_job(f"{TP}=2", overrides))[0]
        attention = [shapes[f"layers.0.attention.{name}_proj.weight"] for name in "qo"]
        return attention, *positions, shapes["head.weight"][0]

    sharded, replicated = [(16, 32), (32, 16)], [(32, 32), (32, 32)]
    assert seen("model.vocab_size=257") == (sharded, 8, 192)
    assert seen("model.vocab_size=257 model.make_vocab_size_divisible_by=1")[2] == 129
    assert seen("tp_plan.colwise_parallel=[] tp_plan.rowwise_parallel=[]") == (replicated, 8, 128)
    assert seen("parallel.sequence_parallel=false") == (sharded, 16, 128)
    assert seen("tp_plan.sequence_parallel=[]") == (sharded, 16, 128)
