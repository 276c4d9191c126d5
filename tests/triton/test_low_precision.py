"""The FP8 kernels against the emulation, and the low-precision update against torch's."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from meshmoe.launch.rank import Rank
from meshmoe.models.kernels.fp8.cast import PLAIN, Dimension, Fp8Cast
from meshmoe.models.kernels.triton import fp8_cast
from meshmoe.trainer.checks.cases.fp8 import Fp8ExpertsCase, Fp8MatmulCase, Fp8MlpCase
from meshmoe.trainer.checks.cases.optimizer import RoundedUpdateCase
from meshmoe.trainer.checks.check import KernelCheck
from meshmoe.trainer.compat import lacks_fp8
from meshmoe.trainer.parallel.world import init_distributed
from tests.helpers import small_job
from tests.models.test_fp8 import hard
from tests.triton.helpers import ON_CPU
from tests.triton.test_command import TINY, launched

RECIPES = pytest.mark.parametrize("blockwise", [False, True], ids=["rowwise", "blockwise"])


@pytest.fixture
def fp8_device(device):
    if reason := lacks_fp8(torch.device(device)):
        pytest.skip(reason)
    return device


def assert_passes(case, kernel, device):
    result = KernelCheck(case, kernel, "bf16", timed=False)(torch.device(device))
    assert result.passed, result


@RECIPES
def test_casts_are_torchs_bit_for_bit(fp8_device, blockwise):
    ours, theirs = Fp8Cast(blockwise, "triton"), Fp8Cast(blockwise)
    stack, shared = (
        hard(280, 200).view(2, 140, 200).to(fp8_device),
        Dimension(all_reduce_max=lambda amax: 4 * amax),
    )
    for arguments in (
        *((stack[0], columns) for columns in (PLAIN, shared)),
        *((weight, columns, PLAIN) for weight in (stack, stack.mT) for columns in (PLAIN, shared)),
    ):
        actual, expected = ours.quantize(*arguments), theirs.quantize(*arguments)
        assert torch.equal(actual.scales, expected.scales)
        assert torch.equal(actual.codes.float(), expected.codes.float())
    rows = theirs.quantize(stack[0])
    assert torch.equal(*(cast.dequantize(rows, torch.bfloat16) for cast in (ours, theirs)))


@RECIPES
def test_a_dense_matmul(fp8_device, blockwise):
    assert_passes(Fp8MatmulCase(150, 200, 136, blockwise), "triton", fp8_device)


@RECIPES
def test_the_norm_and_the_glu_make_the_casts_of_an_mlp(fp8_device, blockwise):
    with mock.patch.object(fp8_cast, "cast", wraps=fp8_cast.cast) as cast:
        assert_passes(Fp8MlpCase(40, 384, 256, blockwise), "triton", fp8_device)
    # Only the output's gradient has no producer here. Each weight is cast for two GEMMs.
    assert sorted(call.kwargs["is_weight"] for call in cast.mock_calls) == [False, *[True] * 4]


@RECIPES
@pytest.mark.parametrize(
    ("backend", "width", "settings"),
    [
        ("triton", 128, {}),
        ("triton", 40, {"activation": "clamped_swiglu", "bias": True, "ranks": 2}),
        ("triton", 128, {"activation": "relu2", "gated": False}),
        ("fused", 40, {}),
    ],
)
def test_experts(fp8_device, blockwise, backend, width, settings):
    case = Fp8ExpertsCase(
        150, 144, width, 3, 2, load="uneven", blockwise=blockwise, fp8="triton", **settings
    )
    assert_passes(case, backend, fp8_device)


@pytest.mark.parametrize(
    "settings",
    [
        ("adamw", 50, 48, "int8", "bf16"),
        ("sgd", 9, 301, "bf16", "bf16"),
        ("nesterov", 50, 48, "int8", "fp32"),
    ],
)
def test_the_update_rounds_as_torchs_does(device, settings):
    assert_passes(RoundedUpdateCase(*settings), "triton", device)


@ON_CPU
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_run_launches_the_fp8_kernels(device):
    settings = "precision=bf16 model.fc_type=fp8 kernels.fp8=triton ep_plan.backend=triton"
    with init_distributed(Rank(), "cpu", 60):
        names = launched(small_job(TINY, settings))
    assert {"_cast_kernel", "_glu_cast_kernel", "_fp8_matmul_kernel", "_wgrad_kernel"} <= names
    assert "_matmul_kernel" not in names
