"""The norms' gradients stay exact to a rounding, however many rows they sum."""

import pytest
import torch
from torch.nn import functional as F

from meshmoe.models.kernels.norms import layer_norm, rms_norm

NORMS = {
    "layer": (
        lambda x, weight, bias: layer_norm(x, weight, bias, 1e-6),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, 1e-6),
    ),
    "rms": (
        lambda x, weight, bias: rms_norm(x, weight, 1e-6),
        lambda x, weight, bias: F.rms_norm(x, weight.shape, weight, 1e-6),
    ),
}


def output_and_gradients(norm, inputs, trained, grad):
    leaves = [one.detach().requires_grad_(index in trained) for index, one in enumerate(inputs)]
    out = norm(*leaves)
    out.backward(grad)
    return [out.detach(), *(leaves[index].grad for index in trained)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "trained"), [("layer", (0, 1, 2)), ("layer", (0,)), ("layer", (1, 2)), ("rms", (0, 1))]
)
def test_a_16_bit_norm_of_many_rows_matches_fp64(name, trained, dtype):
    ours, reference = NORMS[name]
    x, grad = (torch.randn(2, 4096, 2, 96) + 0.3).to(dtype).transpose(1, 2)
    inputs = [x, *torch.randn(2, 96).to(dtype)]
    actual = output_and_gradients(ours, inputs, trained, grad)
    exact = output_and_gradients(reference, [t.double() for t in inputs], trained, grad.double())
    for one, expected in zip(actual, exact, strict=True):
        assert one.dtype == dtype
        assert (one - expected).norm() <= torch.finfo(dtype).eps / 2 * expected.norm()
