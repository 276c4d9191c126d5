"""`torch.compile` gives the same results, and compiles each kind of block once."""

import pytest

from meshmoe.trainer.verify.compare import compare
from tests.helpers import small_job
from tests.trainer.parallel.helpers import graphs_and_report

LAYERS = (
    "train.compile=true model.num_layers=4 model.moe.first_dense_layers=1 "
    "model.moe.router.jitter=0.1 router=sigmoid_bias"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [
        "recompute_plan=full train.micro_batch_size=6",
        "recompute_plan=selective",
        "recompute_plan=offload fsdp_plan=sublayers",
    ],
)
def test_layers_share_their_graphs_and_routing_never_recompiles(ranks, plan):
    job = small_job(LAYERS, "parallel=ep2_fsdp eval.every=1", plan)
    for graphs, report in ranks(2, graphs_and_report, job):
        assert graphs == len(["attention", "router", "dense layer"])
        assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
def test_a_frozen_first_layer_compiles(ranks):
    job = small_job(LAYERS, "parallel.world_size=2 eval.every=1 train.freeze=[embed,layers.0]")
    for _, report in ranks(2, graphs_and_report, job):
        assert report.passed, "\n".join(report.lines())


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_compiled_kernels_match_the_reference():
    from meshmoe.launch.rank import Rank
    from meshmoe.trainer.parallel.world import init_distributed

    with init_distributed(Rank(), "cuda", 60) as device:
        report = compare(small_job(LAYERS, "device=cuda parallel.world_size=1"), device)
    assert report.passed, "\n".join(report.lines())
