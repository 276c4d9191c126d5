"""The emulations of CUDA's operators compute what the CPU's operators do."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshmoe.trainer import compat
from tests.pretend import tensors

BF16 = torch.bfloat16


def assert_as_on_the_cpu(function, reference, shapes, dtype):
    """Forward and backward, against fp32 on the same rounded inputs."""
    torch.manual_seed(0)
    inputs, results = [torch.randn(shape).to(dtype) for shape in shapes], []
    for call, place in (function, {"device": "cuda"}), (reference, {"dtype": torch.float32}):
        leaves = [x.to(**place, copy=True).requires_grad_() for x in inputs]
        out = call(*leaves)
        grad = torch.arange(out.numel()).sin().view(out.shape).to(dtype).to(out)
        results.append([x.cpu().float() for x in (out, *torch.autograd.grad(out, leaves, grad))])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= max(torch.finfo(dtype).eps, 1e-6) * expected.norm()


@pytest.mark.parametrize(
    ("backend", "dtype", "kv_heads", "sizes", "operator"),
    [
        (None, BF16, 2, (24, 16), "cudnn"),
        (SDPBackend.FLASH_ATTENTION, torch.float16, 2, (12, 12), "flash"),
        (None, torch.float32, 4, (24, 16), "efficient"),
        (None, torch.float32, 2, (16, 16), None),
    ],
)
def test_sdpa_takes_cuda_s_kernel(backend, dtype, kv_heads, sizes, operator, monkeypatch):
    called = []
    monkeypatch.setattr(tensors, "observers", [lambda op, *_: called.append(op.__name__)])

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    shapes = (2, 4, 9, sizes[0]), *((2, kv_heads, 9, size) for size in sizes)
    function = sdpa_kernel(backend)(attend) if backend else attend
    assert_as_on_the_cpu(function, attend, shapes, dtype)
    kernels = {name.split("_")[4] for name in called if "dot_product" in name}
    assert kernels == ({operator} if operator else set())


def test_varlen_flash_with_a_window():
    offsets = torch.tensor([0, 7, 7, 12], dtype=torch.int32, device="cuda")
    at = torch.arange(12)
    back = at[:, None] - at
    mask = (back >= 0) & (back < 3) & ((at[:, None] < 7) == (at < 7))

    def masked(*qkv):
        q, k, v = (x.transpose(0, 1) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)

    shapes = (12, 4, 8), (12, 2, 8), (12, 2, 8)
    assert_as_on_the_cpu(
        lambda *qkv: compat.varlen_flash(*qkv, offsets, 7, 3), masked, shapes, BF16
    )


def test_fused_rms_norm():
    def norm(x, weight):
        return F.rms_norm(x, (16,), weight, 1e-6)

    assert_as_on_the_cpu(norm, norm, [(3, 5, 16), (16,)], torch.float32)


def test_a_matmul_into_fp32_is_not_rounded():
    a, b = torch.randn(2, 16, 16).to(BF16)
    out = torch.mm(a.cuda(), b.cuda(), out_dtype=torch.float32)
    torch.testing.assert_close(out.cpu(), a.float() @ b.float())


def test_a_module_moves_and_learns():
    layer = torch.nn.Linear(2, 1, bias=False).cuda()
    layer(torch.ones(3, 2, device="cuda")).sum().backward()
    assert layer.weight.is_cuda and layer.weight.grad.tolist() == [[3, 3]]
