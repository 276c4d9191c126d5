"""Planted faults: the pretended GPUs refuse what a real one would, and take what it would."""

import ast
import fnmatch
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks.devices import clock
from meshmoe.trainer.parallel.world import init_distributed, new_gloo_group
from tests.pretend import syncs
from tests.pretend.machine import machine
from tests.pretend.test_interpreter import N, copy


def gpu(*shape, dtype=torch.float32, device="cuda"):
    return torch.ones(shape, dtype=dtype, device=device)


def bf16(*shape):
    return gpu(*shape, dtype=torch.bfloat16)


def ends():
    return torch.full((2,), 8, dtype=torch.int32, device="cuda")


def adamw(grad=None, step=None):
    lists = gpu(4), gpu(4) if grad is None else grad, gpu(4), gpu(4)
    settings = {"lr": 1.0, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    steps = [gpu() if step is None else step]
    torch._fused_adamw_(*([x] for x in lists), [], steps, **settings, amsgrad=False, maximize=False)


MIXED = {
    "pointwise": lambda: gpu(4) + torch.ones(4),
    "matmul": lambda: gpu(4, 4) @ torch.ones(4, 4),
    "two GPUs": lambda: gpu(4) + gpu(4, device="cuda:1"),
    "into a host scalar": lambda: torch.zeros(()).add_(gpu()),
    "stacked with a host scalar": lambda: torch.stack([gpu(), torch.zeros(())]),
    "host indices": lambda: gpu(4).index_select(0, torch.arange(2)),
    "indices of a GPU": lambda: torch.ones(4)[gpu(2, dtype=torch.int64)],
    "a host step": lambda: adamw(step=torch.ones(())),
    "triton": lambda: copy[(1,)](torch.ones(N), gpu(N), N),
    "triton on another GPU": lambda: copy[(1,)](*gpu(2, N, device="cuda:1"), N),
}


@pytest.mark.parametrize("fault", MIXED)
def test_mixed_devices_fail(fault):
    with pytest.raises((RuntimeError, ValueError), match="on the same device"):
        MIXED[fault]()


REFUSED = {
    "not implemented for": lambda: torch.mm(*gpu(2, 4, 4, dtype=torch.int64)),
    "out_dtype must be": lambda: torch.mm(*gpu(2, 4, 4), out_dtype=torch.bfloat16),
    "matrices must have": lambda: torch.mm(gpu(4, 4), bf16(4, 4), out_dtype=torch.float32),
    "same dtype and layout": lambda: adamw(grad=bf16(4)),
    "multiple of 16 bytes": lambda: F.grouped_mm(bf16(8, 12), bf16(2, 12, 8), offs=ends()),
    "aligned to 16": lambda: F.grouped_mm(bf16(8, 16)[:, 1:9], bf16(2, 8, 8), offs=ends()),
    "flash attention refuses": lambda: torch.ops.aten._scaled_dot_product_flash_attention(
        *gpu(3, 1, 1, 4, 8)
    ),
    "it has no GQA": lambda: torch.ops.aten._scaled_dot_product_efficient_attention(
        gpu(1, 2, 4, 8), *gpu(2, 1, 1, 4, 8), None, True
    ),
    "has no kernel for head": lambda: (
        torch.ops.aten._scaled_dot_product_cudnn_attention(
            *bf16(3, 1, 1, 4, 192).requires_grad_(), None, True
        )[0]
        .sum()
        .backward()
    ),
    "invalid device ordinal": lambda: gpu(1, device=f"cuda:{machine().gpus}"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cuda_refuses_fails(message):
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message]()


@pytest.fixture
def inside_meshmoe(monkeypatch):
    monkeypatch.setattr(syncs, "meshmoe_stack", lambda: ["models/decoder.py:Decoder.forward"])


WAITS = {
    "item": lambda: gpu().item(),
    "if": lambda: bool(gpu()),
    "tolist": lambda: gpu(2).tolist(),
    "cpu": lambda: gpu(2).cpu(),
    "to": lambda: torch.ones(2).to("cuda"),
    "tensor": lambda: torch.tensor([1, 2], device="cuda"),
    "new_tensor": lambda: gpu(2).new_tensor([1, 2]),
    "to pageable memory": lambda: torch.ones(2).copy_(gpu(2), non_blocking=True),
    "mask": lambda: gpu(2)[gpu(2, dtype=torch.bool)],
    "list of indices": lambda: gpu(2)[[0, 1]],
    "nonzero": lambda: gpu(2).nonzero(),
    "bincount": lambda: gpu(2, dtype=torch.int64).bincount(),
    "repeat_interleave": lambda: gpu(2).repeat_interleave(gpu(2, dtype=torch.int64)),
    "grouped_mm in fp32": lambda: F.grouped_mm(gpu(8, 8), gpu(2, 8, 8), offs=ends()),
    "synchronize": lambda: torch.cuda.synchronize(),
    "event": lambda: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("fault", WAITS)
def test_a_host_sync_fails(fault, inside_meshmoe):
    with pytest.raises(syncs.HostSyncError, match=r"in models/decoder\.py:Decoder\.forward"):
        WAITS[fault]()


def test_a_real_frame_is_named_by_its_path_in_the_package(monkeypatch):
    seen = []
    monkeypatch.setattr(syncs, "observers", [lambda what, where: seen.append(where)])
    clock(torch.device("cuda"))
    assert seen == ["trainer/checks/devices.py:clock"]


def qualified_names(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from qualified_names(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef):
            yield prefix + child.name


def test_every_allowed_sync_names_a_function_that_exists():
    functions = [
        f"{file.relative_to(syncs.PACKAGE)}:{name}"
        for package in ("trainer", "models")
        for file in Path(syncs.PACKAGE, package).rglob("*.py")
        for name in qualified_names(ast.parse(file.read_text()))
    ]
    patterns = syncs.ALLOWED | syncs.ALLOWED_BELOW
    assert [pattern for pattern in patterns if not fnmatch.filter(functions, pattern)] == []


def test_grouped_mm_waits_on_sm80_only(inside_meshmoe, monkeypatch):
    F.grouped_mm(bf16(8, 8), bf16(2, 8, 8), offs=ends())
    monkeypatch.setattr(machine(), "arch", "sm80")
    with pytest.raises(syncs.HostSyncError):
        F.grouped_mm(bf16(8, 8), bf16(2, 8, 8), offs=ends())


def test_what_cuda_takes_without_waiting_passes(inside_meshmoe):
    x = torch.ones(2).pin_memory().to("cuda", non_blocking=True) * torch.tensor(3.0)
    x[x > 5] = 0
    back = torch.empty(2, pin_memory=True).copy_(x, non_blocking=True)
    assert back.tolist() == [3, 3] and back.is_pinned() and not torch.ones(2).is_pinned()
    adamw()


def test_unwritten_memory_is_not_zero():
    assert torch.empty(3, device="cuda").isnan().all() and torch.empty_like(bf16(3)).isnan().all()
    assert F.grouped_mm(bf16(9, 8), bf16(2, 8, 8), offs=ends())[8].isnan().all()


def test_each_thread_has_its_own_current_device():
    seen = []
    with torch.cuda.device(1):
        thread = threading.Thread(target=lambda: seen.append(gpu(1).device.index))
        thread.start()
        thread.join()
        assert [gpu(1).device.index, *seen] == [1, 0]


def test_memory_is_counted():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gpu(1000)[1:].neg_()
    assert torch.cuda.memory_allocated() <= before
    assert torch.cuda.max_memory_allocated() == before + 4000


def test_collectives_keep_to_their_backend():
    with init_distributed(Rank(), "cuda", 60):
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(2))
        with pytest.raises(RuntimeError, match="on a gloo group"):
            dist.all_reduce(gpu(2), group=new_gloo_group(60))
        with pytest.raises(ValueError, match="contiguous"):
            dist.all_reduce(gpu(2, 2).T)
        with pytest.raises(TypeError, match="not supported for NCCL"):
            dist.all_reduce(gpu(2, dtype=torch.int16))
