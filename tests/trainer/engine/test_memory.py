"""The count of a rank's model state, and the advice when memory runs out."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from meshmoe.trainer.engine import memory
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.out_of_memory import require_host_memory
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.optim.optimizer import Optimizer
from tests.helpers import CPU, small_job, small_run


def allocated_state_bytes(job):
    run = build(job, CPU)
    run.stepper.backward(run.batches(1))
    shards, state = run.stepper.model.shards, run.stepper.optimizer.state
    return {
        "weights": sum(shard.weight.nbytes for shard in shards),
        "gradients": sum(shard.grad.nbytes for shard in shards),
        "optimizer state": sum(t.nbytes for named in state.values() for t in named.values()),
    }


@pytest.mark.parametrize(
    "settings",
    [
        "parallel=ep2_fsdp",
        "parallel=hsdp optimizer=muon",
        "precision=bf16 optimizer.state_dtype=int8 optimizer.master_dtype=bf16",
    ],
)
def test_the_counted_state_is_what_a_rank_allocates(ranks, settings):
    job = small_job("parallel.world_size=4 fsdp_plan.ignored_modules=[embed]", settings)
    assert memory.model_state_bytes(job) == ranks(4, allocated_state_bytes, job)[0]


@pytest.mark.parametrize(
    ("megabytes", "settings", "kept"),
    [(100, "", True), (2, "", False), (100, "fsdp_plan.reshard_after_forward=true", False)],
)
def test_weights_stay_gathered_where_memory_allows(megabytes, settings, kept):
    with mock.patch.object(memory, "host_memory", lambda: megabytes * 10**6):
        job = small_job("parallel.world_size=2 train.micro_batch_size=4", settings)
    assert job.config.parallel.keep_weights_gathered is kept


def test_a_model_that_cannot_fit_is_refused_with_its_parts():
    with pytest.raises(UserError, match=r"(?s)Out of memory.*GB  optimizer state.*smaller model"):
        small_run("model.hidden_size=65536 model.moe.ffn_hidden_size=65536")


def test_a_refused_allocation_says_where_what_was_held_and_what_helps():
    attention = "torch.nn.functional.scaled_dot_product_attention"
    with (
        mock.patch(attention, lambda *args, **kwargs: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(UserError) as caught,
    ):
        small_run("")
    words = "in the forward pass.*weights.*gradients.*optimizer state.*activations"
    assert re.search(f"(?s){words}.*micro_batch_size=12.*recompute_plan=full", str(caught.value))


def test_a_gpus_error_in_the_optimizer_gets_no_advice_on_activations():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    with (
        mock.patch.object(Optimizer, "step", side_effect=error),
        pytest.raises(UserError) as caught,
    ):
        small_run("")
    assert re.search(r"(?s)in the optimizer step.*to shard over.*2\.00 GiB", str(caught.value))
    assert "recompute" not in str(caught.value)


def test_offloading_more_state_than_the_host_has_is_refused():
    job = replace(small_job("optimizer.cpu_offload=0.5"), device_type="cuda")
    require_host_memory(job, 1)
    with pytest.raises(UserError, match=r"cpu_offload=0\.5 needs .* of pinned memory"):
        require_host_memory(job, 10**9)
