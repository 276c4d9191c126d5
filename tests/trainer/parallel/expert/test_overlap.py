"""Overlapped micro-batches: what runs under each collective, and that nothing learnt changes."""

import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshmoe.launch import watchdog
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.expert import hop, overlap
from meshmoe.trainer.parallel.expert.alltoall import AllToAll
from meshmoe.trainer.parallel.expert.async_collective import waiting
from tests.helpers import CPU, small_job, small_run
from tests.trainer.parallel.helpers import (
    ACCUMULATE,
    EP,
    ETP,
    HEAVY_LOSSES,
    PP,
    REENTRANT,
    RICH_LAYER,
    TP,
    assert_matches_reference,
)

OVERLAP = f"{EP}=2 ep_plan.overlap_microbatches=true"
PIPELINE = f"{PP}=2 model.num_layers=4 train.global_batch_size=12 train.micro_batch_size=1"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        # The two passes meet in a unit that the one frees while the other needs it.
        f"{ACCUMULATE} {RICH_LAYER} model.tie_embeddings=true model.num_layers=3",
        f"{ACCUMULATE} fsdp_plan=sublayers recompute_plan=full ep_plan.redundant_experts=1",
        f"{TP}=2 {ETP}=2 recompute_plan=full {REENTRANT} ep_plan=allgather {RICH_LAYER}",
        f"{PIPELINE} parallel.pipeline_schedule=dualpipev ep_plan.redundant_experts=2",
        f"{PIPELINE} parallel.keep_weights_gathered=false recompute_plan=offload",
    ],
)
def test_it_learns_what_one_process_learns(ranks, overrides):
    assert_matches_reference(ranks, 4, f"{OVERLAP} {HEAVY_LOSSES} {overrides}")


class CountMatmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket is torch.ops.aten.mm
        return op(*args, **(kwargs or {}))


def hidden_fractions(job):
    """Return the fractions of all_to_alls, and of reads of counts, that overlap a matmul."""
    run, matmuls, collectives, reads = build(job, CPU), CountMatmuls(), [], []
    read = AllToAll._read

    def watching(seen, function):
        before = matmuls.count
        return lambda *args: (function(*args), seen.append(matmuls.count > before))[0]

    with (
        mock.patch.object(hop, "waiting", lambda *args: watching(collectives, waiting(*args))),
        mock.patch.object(AllToAll, "_read", lambda *args: watching(reads, read)(*args)),
        matmuls,
    ):
        run.stepper.backward(run.batches(1))
    return [sum(seen) / len(seen) for seen in (collectives, reads)]


@pytest.mark.parametrize(
    ("size", "overrides", "collectives", "reads"),
    [
        # 11 of 12 micro-batches have a partner, and a pair's first dispatch has nothing before it.
        (2, "ep_plan.overlap_microbatches=false", 0, 0),
        (2, "", 0.84, 0.65),
        (2, "recompute_plan=full", 0.9, 0.65),
        pytest.param(
            4,
            f"{PP}=2 model.num_layers=12 parallel.pipeline_schedule=dualpipev",
            0.64,
            0.5,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_other_pass_computes_under_each_collective(ranks, size, overrides, collectives, reads):
    layout = f"parallel.world_size={size} train.micro_batch_size=1 model.num_layers=4"
    for found in ranks(size, hidden_fractions, small_job(OVERLAP, layout, overrides)):
        assert found[0] >= collectives and found[1] >= reads, found
        assert collectives or not any(found)


def test_recompute_runs_under_the_combines_gradient(ranks):
    job = small_job("parallel=ep2_fsdp recompute_plan=full")
    # A layer sends tokens and routing forward, again and back, and its output forward and back.
    assert ranks(2, hidden_fractions, job)[0] == [1 / 8, 0]


@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_an_error_in_either_pass_ends_both(failing):
    turns = []

    def work(name):
        for turn in range(3):
            turns.append(name)
            if turn == 1 and name == failing:
                raise torch.OutOfMemoryError(name)
            overlap.handing_over(lambda: None)()

    with pytest.raises(torch.OutOfMemoryError, match=failing):
        overlap.run_overlapped(lambda: work("forward"), lambda: work("backward"), CPU, lambda: None)
    assert overlap._backward_thread().submit(threading.get_ident).result(5)
    assert turns == (["forward", "backward"] * 2)[: 3 if failing == "forward" else 4]


def test_the_watchdog_sees_the_pass_whose_turn_it_is():
    seen, frame = [], "in run_backward"

    def work():
        seen.append(watchdog._working_frames()[-1].f_code.co_name != "wait")
        seen.append(frame in watchdog._stacks())
        overlap.handing_over(lambda: None)()

    overlap.run_overlapped(lambda: (time.sleep(0.2), work()), work, CPU, lambda: None)
    assert seen == [True, False, True, True]


def shares_a_group_with_attention(job):
    meshes = build(job, CPU).stepper.model.meshes
    return meshes["expert"].group is meshes["tensor"].group


def test_a_dispatch_does_not_queue_up_with_the_attention_of_the_other_pass(ranks):
    assert ranks(2, shares_a_group_with_attention, small_job(OVERLAP, f"{TP}=2")) == [False] * 2


def test_the_default_micro_batch_gives_it_pairs():
    assert small_job(OVERLAP).micro_batches == 4


@pytest.mark.slow
def test_a_profile_has_both_passes(capfd):
    small_run(OVERLAP, "run_dir=run profile.step_start=2 profile.level=2")
    trace = Path("run/profile/rank-0.json").read_text()
    assert trace.count('"name": "_BlockedExpertsBackward"') == 4 * 2
    assert "experts" in capfd.readouterr().out.partition("by range")[2]
