"""The patched interpreter, compared with torch's bf16."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.pretend.interpreter import install

N = 1024


@pytest.fixture(autouse=True)
def patched(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # beside pretended GPUs, it allows CPU tensors
    install()
    torch.manual_seed(0)


@triton.jit
def copy(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at))


@triton.jit
def arithmetic(x, y, out, scale, negate, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, tl.where(a < b, a * b + 0.5, -a))
    tl.store(out + SIZE + at, tl.where(negate, -a, a) * scale)
    tl.store(out + 2 * SIZE + at, tl.sum(a) + tl.zeros([SIZE], tl.bfloat16))


@triton.jit
def matmul(x, y, out):
    out.store([0, 0], tl.dot(x.load([0, 0]), y.load([0, 0]).T).to(tl.bfloat16))


def test_casts_round_to_nearest_even():
    x = torch.randn(N)
    x[:7] = torch.tensor(
        [1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9, 3.4e38, -torch.inf, torch.nan, 1e-39]
    )
    low, back = torch.empty(N, dtype=torch.bfloat16), torch.empty(N)
    copy[(1,)](x, low, N)
    copy[(1,)](low, back, N)
    torch.testing.assert_close(back, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_arithmetic_is_on_values():
    (a, b), out = torch.randn(2, N).bfloat16(), torch.empty(3, N)
    arithmetic[(1,)](a, b, out, 0.3, True, N)
    assert torch.equal(out[0], torch.where(a < b, a * b + 0.5, -a).float())
    assert torch.equal(out[1], -a.float() * 0.3)
    torch.testing.assert_close(out[2, 0].bfloat16(), a.sum())


def test_dot_through_host_descriptors():
    x, y, out = torch.randint(-9, 9, (3, 24, 32)).bfloat16()
    matmul[(1,)](*(TensorDescriptor.from_tensor(t, [32, 32]) for t in (x, y, out)))
    assert torch.equal(out[:, :24], (x.float() @ y.float().T).bfloat16())


def test_an_access_out_of_bounds_raises():
    with pytest.raises(triton.runtime.errors.InterpreterError, match="illegal memory access"):
        copy[(1,)](torch.zeros(N), torch.zeros(N - 1), N)
