"""What a step does once, and what it never does."""

import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshmoe.launch.rank import Rank
from meshmoe.models.kernels import rehearsal
from meshmoe.trainer.data.loader import prefetch
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.engine.step import PendingOutcome
from meshmoe.trainer.parallel.world import init_distributed
from tests.helpers import CPU, small_job

# These make the host wait for an accelerator: for a value, or for the size of their result.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2"}


class Waits(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        masked = name.startswith("index") and any(
            index is not None and index.dtype == torch.bool
            for index in (args[1] if isinstance(args[1], list | tuple) else [])
        )
        if name in WAITING or masked:
            self.events.append(name)
        return op(*args, **(kwargs or {}))


def waits_of_an_accelerator(job):
    """Runs an accelerator's path on the CPU, noting each update and all that would wait."""
    run, events = build(job, CPU), []
    run.job = replace(job, device_type="cuda")
    update = run.stepper.update
    run.stepper.update = lambda *args: events.append("update") or update(*args)

    def noting(name):
        method = getattr(torch.Tensor, name)
        return lambda tensor: events.append(name) or method(tensor)

    with (
        mock.patch.object(rehearsal, "takes_cpu_path", lambda device: False),
        mock.patch.object(
            PendingOutcome, "wait", lambda _: events.append("read") or mock.Mock(skipped=False)
        ),
        mock.patch.multiple(torch.Tensor, **{n: noting(n) for n in ("tolist", "cpu", "numpy")}),
        Waits(events),
    ):
        assert [result.step for result in train(run)] == [1, 2, 3, 4, 5]
    return events


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "settings", "splits"),
    [
        (1, "precision=fp16 router=sigmoid_bias train.micro_batch_size=12", 0),
        (2, "optimizer=muon recompute_plan=full", 0),
        (2, "parallel=ep2_fsdp optimizer=sgd", 2),  # each layer's uneven split
    ],
)
def test_the_host_waits_only_at_log_lines(ranks, size, settings, splits):
    job = small_job(f"parallel.world_size={size} train.steps=5 train.log_every=4", settings)
    step = ["tolist"] * splits + ["update"]
    expected = [*step, "read", *step * 3, *["read"] * 3, *step, "read"]
    assert ranks(size, waits_of_an_accelerator, job)[0] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_never_waits_for_a_gpu(optimizer):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("torch's grouped GEMM waits for its sizes on this GPU")
    job = small_job(f"device=cuda precision=bf16 parallel.world_size=1 optimizer={optimizer}")
    with init_distributed(Rank(), "cuda", 60) as device:
        run = build(job, device)
        run.stepper.update(run.stepper.backward(run.batches(1)), 1e-3).wait()
        torch.cuda.set_sync_debug_mode("error")
        try:
            pending = run.stepper.update(run.stepper.backward(run.batches(2)), 1e-3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not pending.wait().skipped


def casts_and_gradients(job):
    run, casts = build(job, CPU), []
    shards = run.stepper.model.shards
    masters = {shard.weight.untyped_storage(): shard.name for shard in shards}

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            sources = (
                {"_to_copy": args[:1], "_foreach_copy_": args[-1]}.get(op.overloadpacket.__name__)
                if args
                else None
            )
            casts.extend(masters.get(t.untyped_storage()) for t in sources or [])
            return op(*args, **(kwargs or {}))

    with Casts():
        run.stepper.backward(run.batches(1))
    return [name for name in casts if name], {s.name: s.grad.numpy() for s in shards}


def test_weights_are_cast_once_a_step_and_gradients_add_up_in_fp32(ranks):
    job = "precision=bf16 router=balanced train.micro_batch_size="
    (once, unsplit), (casts, summed) = (
        ranks(1, casts_and_gradients, small_job(job + size))[0] for size in ("24", "1")
    )
    assert (
        casts == once == [name for name in unsplit if "router" not in name and "embed" not in name]
    )
    for name, grad in summed.items():
        grad, expected = torch.from_numpy(grad), torch.from_numpy(unsplit[name])
        assert (grad - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm(), name
        assert not torch.equal(grad, grad.bfloat16().float()), name


def test_the_next_step_is_read_meanwhile_and_its_error_waits_its_turn():
    reached = threading.Event()

    def read(step):
        if step == 2:
            reached.set()
            raise OSError("unreadable")
        return step

    steps = prefetch(read, range(1, 4), CPU, check=lambda step: None)
    assert next(steps)[0] == 1
    assert reached.wait(10)
    with pytest.raises(OSError, match="unreadable"):
        next(steps)
