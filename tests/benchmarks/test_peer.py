"""The benchmark's baselines train and compute as our side does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.layer import time_layers
from benchmarks.peer import train_peer
from benchmarks.report import layer_lines
from meshmoe.launch.rank import Rank
from meshmoe.trainer.parallel.world import init_distributed
from tests.helpers import CPU, column, small_job

FEW = "model.num_layers=1 train.global_batch_size=2"


def peer_rows(kind, *overrides):
    with init_distributed(Rank(), "cpu", 60):
        return train_peer(small_job(FEW, *overrides), kind, CPU)


def test_the_peer_accumulates_and_logs_at_our_steps():
    one_batch = peer_rows("autocast", "model.moe.balance_loss_weight=0")
    accumulated = peer_rows(
        "autocast", "model.moe.balance_loss_weight=0 train.micro_batch_size=1 train.log_every=5"
    )
    assert column(accumulated, "step") == [1, 3]
    assert column(accumulated, "loss") == pytest.approx(column(one_batch, "loss")[::2], abs=1e-4)


@pytest.mark.parametrize(("kind", "dtype"), [("autocast", torch.float32), ("cast", torch.bfloat16)])
def test_autocast_alone_leaves_the_peers_experts_in_fp32(kind, dtype):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "grouped_mm" in op.__name__:
                seen.add(args[0].dtype)
            return op(*args, **(kwargs or {}))

    with Watch():
        peer_rows(kind, "precision=bf16 train.steps=1")
    assert seen == {dtype}


def test_the_timed_layers_compute_the_same_thing():
    timings = time_layers(small_job(FEW), rounds=1)
    assert list(timings) == ["meshmoe", "transformers"]
    assert timings["transformers"]["difference"] < 1e-5
    assert all(len(side["forward"]) == len(side["backward"]) == 5 for side in timings.values())
    assert any("meshmoe / transformers" in line for line in layer_lines(timings, 1e6, 1e9))
