"""The chunked recurrence and the short convolution, and hybrid models on packed documents."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.layouts import FAMILIES
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.build import unsharded_model
from meshmoe.models.kernels.chunked_scan import chunked
from meshmoe.models.kernels.linear_attention import linear_attention, recurrent
from meshmoe.models.kernels.short_conv import short_conv
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.micro_batch import make_context
from meshmoe.trainer.planner.probe.tracer import Timeline
from tests.helpers import CPU, small_config

both_rules = pytest.mark.parametrize("delta_rule", [True, False], ids=["delta", "mamba"])


def operands(length, delta_rule, rate=0.3, dtype=torch.float64):
    torch.manual_seed(0)
    q, k = (F.normalize(torch.randn(2, length, 2, 5, dtype=dtype), dim=-1) for _ in "qk")
    v = torch.randn(2, length, 6, 3, dtype=dtype)
    log_decay, beta = (torch.rand(2, length, 6, dtype=dtype) for _ in range(2))
    beta[:, ::5] = 0
    tensors = q, k, v, -rate * log_decay, beta if delta_rule else None
    return [None if x is None else x.requires_grad_() for x in tensors]


def gradients(out, inputs):
    grad = torch.randn(out.shape, dtype=out.dtype, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(out, [x for x in inputs if x is not None], grad)


@both_rules
@pytest.mark.parametrize(("length", "rate"), [(1, 1), (7, 1), (64, 0.01), (150, 0.1), (130, 200)])
def test_the_chunked_form_equals_the_recurrence(delta_rule, length, rate):
    inputs = operands(length, delta_rule, rate)
    (out, state), (expected, expected_state) = chunked(*inputs), recurrent(*inputs)
    torch.testing.assert_close((out, state), (expected, expected_state), atol=1e-12, rtol=0)
    ours, theirs = gradients(out, inputs), gradients(expected, inputs)
    torch.testing.assert_close(ours, theirs, atol=1e-11, rtol=0)


@both_rules
def test_packed_documents_equal_each_one_alone(delta_rule):
    lengths, inputs = [3, 1, 60, 70, 16], operands(150, delta_rule)
    starts = torch.zeros(2, 150, dtype=torch.bool)
    starts[:, [3, 4, 64, 134]] = True
    out = linear_attention(*inputs, Documents(starts))
    pieces = zip(*([None] * 5 if x is None else x.split(lengths, 1) for x in inputs), strict=True)
    expected = torch.cat([recurrent(*piece)[0] for piece in pieces], 1)
    torch.testing.assert_close(out, expected, atol=1e-12, rtol=0)
    ours, theirs = gradients(out, inputs), gradients(expected, inputs)
    torch.testing.assert_close(ours, theirs, atol=1e-11, rtol=0)


@both_rules
def test_memory_and_work_are_linear_in_the_length(delta_rule):
    def cost(length):
        inputs = operands(length, delta_rule, dtype=torch.float32)
        with Timeline() as timeline, FlopCounterMode(display=False) as counter:
            gradients(chunked(*inputs)[0], inputs)
        return torch.tensor([max(map(sum, timeline.levels("block"))), counter.get_total_flops()])

    assert ((cost(1280) / cost(128)) <= 10.1).all()


@pytest.mark.parametrize("length", [2, 9])
def test_the_short_convolution_equals_torchs_in_each_document(length):
    x, weight, bias = inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 2 * length, 5), (5, 1, 4), (5,))
    ]
    out = short_conv(x, weight, bias, torch.arange(length).repeat(2, 2))
    alone = [F.conv1d(F.pad(one.mT, (3, 0)), weight, bias, groups=5) for one in x.chunk(2, 1)]
    expected = F.silu(torch.cat(alone, 2).mT)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(gradients(out, inputs), gradients(expected, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_one_documents_tokens_change_no_bit_of_anothers_logits(family, dtype):
    # Forced balance keeps each expert's GEMM the same shape, on which its rounding may depend.
    config = small_config(FAMILIES[family], "model.vocab_size=50 router=balanced").model
    model = unsharded_model(config, CPU, seed=0, dtype=dtype)
    starts = torch.zeros(1, 150, dtype=torch.bool)
    starts[0, [30, 100]] = True
    tokens = torch.randint(50, starts.shape, generator=torch.Generator().manual_seed(0))
    changed = tokens.clone()
    changed[0, 30:100] = (changed[0, 30:100] + 1) % 50

    def logits(ids):
        batch = Batch(ids, ids, torch.ones_like(starts), torch.zeros(1).long(), Documents(starts))
        return model(ids, make_context(batch, dtype=dtype))[0]

    before, after = logits(tokens), logits(changed)
    assert torch.equal(before[:30], after[:30]) and torch.equal(before[100:], after[100:])
    assert not torch.equal(before[30:100], after[30:100])
