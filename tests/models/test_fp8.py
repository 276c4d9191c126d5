"""FP8's format and emulation, against torch's own casts and scaled matmul."""

import itertools

import pytest
import torch

from meshmoe.models.fp8 import Shard, dimension
from meshmoe.models.kernels.fp8.cast import E4M3, PLAIN, Fp8Cast, scales_for
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.kernels.matmul import linear
from meshmoe.trainer.checks.cases.fp8 import Fp8ExpertsCase
from meshmoe.trainer.checks.check import KernelCheck

CASTS = [Fp8Cast(blockwise=False), Fp8Cast(blockwise=True)]
RECIPES = pytest.mark.parametrize("cast", CASTS, ids=["rowwise", "blockwise"])


def hard(rows, columns):
    """Return bf16 values with zero rows, outliers, and rows at both ends of the range."""
    torch.manual_seed(0)
    x = torch.randn(rows, columns) * torch.randn(rows, columns).mul(3).exp()
    x[0], x[1, 5], x[2], x[3] = 0, 1e30, x[2] * 1e-36, x[3] * 1e25
    return x.bfloat16()


def by_hand(x, height, width):
    """Cast each tile with torch's e4m3, by the smallest power of two that keeps it within 448."""
    out = torch.empty_like(x)
    for row, column in itertools.product(range(0, len(x), height), range(0, x.shape[1], width)):
        tile = x[row : row + height, column : column + width].double()
        scale = (tile.abs().max() / 448).log2().ceil().clamp(min=-100).exp2()
        out[row : row + height, column : column + width] = (tile / scale).to(E4M3).double() * scale
    return out


def test_a_scale_is_the_smallest_power_of_two_that_fits():
    amax = torch.tensor([448.0, 448.001, 224.0, 1.0, 0.0])
    assert scales_for(amax).tolist() == [1, 2, 0.5, 2**-8, 2**-100]


@RECIPES
def test_the_emulation_is_exact(cast):
    x, width = hard(200, 300), 128 if cast.blockwise else 300
    rounded = cast.emulate(x)
    assert torch.equal(rounded, by_hand(x, 1, width)) and rounded.isfinite().all()
    assert torch.equal(cast.dequantize(cast.quantize(x), x.dtype)[:, :300], rounded)
    assert torch.equal(cast.emulate(rounded), rounded)  # so a dispatcher's cast adds no error
    for weight in (x, x.T):
        height, width = (128, 128) if cast.blockwise else (1, weight.shape[1])
        assert torch.equal(cast.emulate(weight, PLAIN, PLAIN), by_hand(weight, height, width))


def test_the_emulated_matmul_is_torchs_scaled_matmul():
    cast, x, weight = Fp8Cast(), torch.randn(24, 64), torch.randn(32, 64)
    (a, a_scales), (b, b_scales) = cast.quantize(x), cast.quantize(weight, PLAIN, PLAIN)
    theirs = torch._scaled_mm(a, b.T, a_scales, b_scales.view(1, -1), out_dtype=torch.float32)
    torch.testing.assert_close(Fp8Matmul(None, cast).forward(x, weight), theirs)


@RECIPES
def test_a_token_does_not_depend_on_the_others_and_nan_is_not_hidden(cast):
    x, weight = torch.randn(8, 160, requires_grad=True), torch.randn(48, 160, requires_grad=True)
    others = x.detach().clone()
    others[1:] *= 1e6
    others[2, 3], others[3, 4] = torch.nan, torch.inf
    out = [linear(one, weight, Fp8Matmul(None, cast)) for one in (x, others)]
    assert torch.equal(out[0][0], out[1][0]) and not out[1][2:4].isfinite().any()


@RECIPES
@pytest.mark.parametrize("dim", [-1, -2])
def test_scales_follow_the_unsharded_matrix(cast, dim):
    """Three ranks cut gate and up, of 300 each, in the middle of blocks."""
    weight = hard(600, 600)[torch.randperm(600)]
    shards = [one.flatten(dim - 1, dim) for one in weight.unflatten(dim, (2, 300)).chunk(3, dim)]

    def rounded(x, along):
        return cast.emulate(x, *((along, PLAIN) if dim == -1 else (PLAIN, along)))

    def on_each_rank(all_reduce_max):
        places = [Shard(100 * rank, 300, all_reduce_max) for rank in range(3)]
        return [
            rounded(x, dimension(cast, 100, 2, one)) for x, one in zip(shards, places, strict=True)
        ]

    sent = []
    on_each_rank(lambda amax: sent.append(amax) or amax)
    results = on_each_rank(lambda _: torch.stack(sent).amax(0))
    joined = torch.cat([one.unflatten(dim, (2, 100)) for one in results], dim).flatten(dim - 1, dim)
    assert torch.equal(joined, rounded(weight, dimension(cast, 300, 2)))


@RECIPES
@pytest.mark.parametrize("load", ["uneven", "none"])
def test_experts_with_zero_rows_outliers_and_no_tokens(cast, load):
    case = Fp8ExpertsCase(40, 20, 140, 6, 2, load=load, blockwise=cast.blockwise, fp8="emulated")
    result = KernelCheck(case, "fused", "bf16", timed=False)(torch.device("cpu"))
    assert result.passed, result
