"""NF4: its code book, its rounding and its size."""

import pytest
import torch

from meshmoe.models.kernels.nf4 import CODE_BOOK, Nf4Layout, dequantize, quantize
from meshmoe.trainer.parallel.blueprint import Blueprint
from tests.helpers import compose


def test_the_code_book_is_the_papers_quantiles():
    offset = 0.9677083
    positive, negative = (torch.special.ndtri(torch.linspace(offset, 0.5, n)[:-1]) for n in (9, 8))
    expected = torch.cat([-negative, torch.zeros(1), positive.flip(0)]) / positive[0]
    torch.testing.assert_close(torch.tensor(CODE_BOOK), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [1, 64, 100])
def test_each_weight_becomes_the_nearest_code_of_its_block(size):
    values = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    values[1] = 0
    expected = []
    for block in values.split(64, 1):
        scales = block.abs().amax(1, keepdim=True).bfloat16().float()
        choices = (scales * torch.tensor(CODE_BOOK))[:, None].expand(*block.shape, 16)
        nearest = (choices - block[..., None]).abs().argmin(2, keepdim=True)
        expected.append(choices.gather(2, nearest)[..., 0])
    packed = quantize(values)
    assert torch.equal(dequantize(packed, size, torch.float32), torch.cat(expected, 1))
    rounded = dequantize(packed, size, torch.bfloat16).float()
    torch.testing.assert_close(rounded, torch.cat(expected, 1), atol=0, rtol=2**-7)


def test_a_transposed_stack_has_its_blocks_along_the_rows():
    stack, layout = torch.randn(2, 70, 5), Nf4Layout(70, transposed=True)
    assert layout.pack(stack).shape == layout.packed_shape(stack.shape) == (2, 5, 68)
    expected = dequantize(quantize(stack[1, :, 3]), 70, torch.float32)
    assert torch.equal(layout.unpack(layout.pack(stack), torch.float32)[1, :, 3], expected)


def test_a_large_base_takes_under_six_tenths_of_a_byte_a_parameter():
    config = compose("model=qwen3_30b_a3b lora=all lora.base_dtype=nf4")
    weights = Blueprint(config, "bf16").unsharded.parameters()
    assert sum(weight.nbytes for weight in weights if not weight.requires_grad) < 0.6 * 30.5e9
