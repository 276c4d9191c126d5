from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.verify.compare import compare, compare_run
from tests.helpers import CPU, small_job

LAYERS = (
    "train.compile=true model.num_layers=4 model.moe.first_dense_layers=1 "
    "model.moe.router.jitter=0.1 router=sigmoid_bias"
)


def graphs_and_report(job):
    """Traces as the real compiler does, and leaves out only its slow code generation."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    with mock.patch.object(torch, "compile", partial(torch.compile, backend=counter)):
        run = build(job, CPU)
    report = compare_run(run)
    evaluate(run.stepper.model, run.loader, run.corpus, 1)
    # The tracer may start a function over, and leaves its first try empty.
    return sum(len(module.graph.nodes) > 0 for module in counter.graphs), report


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


def test_a_frozen_first_layer_compiles(ranks):
    job = small_job(LAYERS, "parallel.world_size=2 eval.every=1 train.freeze=[embed,layers.0]")
    for _, report in ranks(2, graphs_and_report, job):
        assert report.passed, "\n".join(report.lines())


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_compiled_kernels_learn_what_plain_ones_do():
    from meshmoe.launch.rank import Rank
    from meshmoe.trainer.parallel.world import joined

    with joined(Rank(), "cuda", 60) as device:
        report = compare(small_job(LAYERS, "device=cuda parallel.world_size=1"), device)
    assert report.passed, "\n".join(report.lines())
