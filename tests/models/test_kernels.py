"""Each fast path beside its reference implementation, and what it saves for the backward pass."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from meshmoe.models.attention.sdpa import causal_attention
from meshmoe.models.flops import attention_core_flops, flops_per_token
from meshmoe.models.kernels.activations import ACTIVATIONS, GLU, activate
from meshmoe.models.kernels.cpu import gemm
from meshmoe.models.kernels.cpu.attention import blocked_attention
from meshmoe.models.kernels.loss import summed_cross_entropy
from meshmoe.models.kernels.matmul import fp32_linear, fused_linear
from meshmoe.models.kernels.norms import rms_norm
from meshmoe.models.kernels.rope import apply_rope, reference_rope
from meshmoe.models.moe.backends import Matrices, Routing, fused, reference
from tests.helpers import assert_within_bounds
from tests.models.helpers import context_for, random_tokens, small_model

ANGLES = torch.arange(20.0).view(5, 1, 4)
COS, SIN = ANGLES.cos().repeat(1, 1, 2), torch.cat([-ANGLES.sin(), ANGLES.sin()], -1)
LABELS = torch.arange(600) % 40

FAST_PATHS = {
    "rms_norm": (
        lambda x, w: rms_norm((x + 1)[..., 1:, :], w, 0.1),
        lambda x, w: F.rms_norm((x + 1)[..., 1:, :], (8,), w, 0.1),
        [(2, 5, 3, 8), (8,)],
    ),
    "rotate": (
        lambda x: apply_rope(x, COS.to(x), SIN.to(x)),
        lambda x: reference_rope(x, COS, SIN),
        [(2, 5, 3, 8)],
    ),
    "fused_linear": (
        fused_linear,
        lambda x, *weights: torch.cat([F.linear(x, w) for w in weights], -1),
        [(2, 5, 8), (6, 8), (3, 8), (3, 8)],
    ),
    "fp32_linear": (fp32_linear, F.linear, [(2, 5, 8), (6, 8)]),
    "loss": (
        lambda x, w: summed_cross_entropy(x, w / 4, LABELS.to(x.device)),
        lambda x, w: F.cross_entropy(x @ w.T / 4, LABELS, reduction="sum"),
        [(600, 8), (40, 8)],
    ),
} | {
    f"{name} in {parts}": (
        lambda x, glu=glu: activate(x, glu),
        glu.forward,
        [(2, 5, 8)],
    )
    for name in ACTIVATIONS
    for parts in (1, 2)
    for glu in [GLU(name, parts)]
}


def results(function, shapes, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    leaves = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    out = function(*leaves)
    grads = torch.autograd.grad(out, leaves, torch.randn(out.shape).to(out))
    return dict(enumerate(tensor.float().cpu() for tensor in (out, *grads)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("fast", "expected_of", "shapes"), FAST_PATHS.values(), ids=FAST_PATHS)
def test_fast_path_equals_its_reference(fast, expected_of, shapes, device):
    expected = results(expected_of, shapes)
    assert_within_bounds(results(fast, shapes, device=device), expected)
    for dtype in (torch.bfloat16, torch.float16):
        for key, tensor in results(fast, shapes, dtype, device).items():
            error = (tensor - expected[key]).norm()
            assert error <= 3 * torch.finfo(dtype).eps * expected[key].norm(), (dtype, key)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.names.append(op.overloadpacket.__name__)
        self.largest = max(self.largest, out.numel() if torch.is_tensor(out) else 0)
        return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_loss_never_holds_all_the_logits(dtype):
    x, weight = (torch.randn(n, 4, dtype=dtype, requires_grad=True) for n in (2048, 100))
    with Operations() as seen:
        summed_cross_entropy(x, weight, torch.zeros(2048, dtype=torch.long)).backward()
    assert seen.largest == 2048 * 100 / 4


def test_experts_sort_once_and_keep_one_matmul():
    shapes, kept = [(50, 16), (50, 2), (4, 2, 8, 16), (4, 16, 8)], []
    inputs = x, weights, *matrices = [torch.randn(shape, requires_grad=True) for shape in shapes]
    routing = Routing(torch.rand(50, 4).topk(2).indices, weights, 100)
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with Operations() as seen, keeping:
        fused(x, routing, Matrices(*matrices, "silu")).backward(torch.ones(50, 16))
    assert seen.names.count("sort") == 1
    assert [t.shape for t in kept if all(t is not given for given in inputs)] == [(100, 2 * 8)]


def test_queries_keys_and_values_come_from_one_matmul_and_so_do_gate_and_up():
    model, tokens = small_model(num_layers=1, moe={"num_experts": 0}), random_tokens()
    with Operations() as seen:
        model(tokens, context_for(tokens))
    assert seen.names.count("mm") == len(["qkv", "o", "gate and up", "down", "head"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head_dim": 12, "tie_embeddings": True, "moe": {"num_experts": 0}},
        {"moe": {"num_shared_experts": 2, "shared_expert_gate": True, "gated": False}},
        {"moe": {"first_dense_layers": 1, "top_k": 3}, "ffn_hidden_size": 40},
    ],
)
def test_flops_agree_with_a_counter(settings):
    model, tokens = small_model(**settings), random_tokens()
    config, length = model.config, tokens.shape[1]
    for layer in config.moe_layers:
        model.layers[str(layer)].moe.experts.backend = reference
    plain_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with FlopCounterMode(display=False) as counter, plain_attention:
        model(tokens, context_for(tokens)).sum().backward()
    # Plain attention also computes the half that the causal mask then hides.
    hidden_half = config.num_layers * attention_core_flops(config, length)
    expected = (flops_per_token(config, length) + hidden_half) * tokens.numel()
    assert counter.get_total_flops() == expected


@pytest.mark.parametrize("length", [192, 301])
def test_blocked_attention_matches_torchs_in_fp64(length):
    inputs = [torch.randn(2, length, heads, 8).transpose(1, 2) for heads in (4, 2, 2)]
    grad, results = torch.randn_like(inputs[0]), []
    for dtype in (torch.float32, torch.float64):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = causal_attention(*leaves)
        assert ("Blocked" in out.grad_fn.name()) == (dtype == torch.float32)
        results.append([out, *torch.autograd.grad(out, leaves, grad.to(dtype))])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1, 37, 301])
def test_blocked_attention_in_16_bits_is_within_rounding_of_fp64(length, dtype):
    *inputs, grad = (torch.randn(2, length, h, 8).to(dtype).transpose(1, 2) for h in (4, 2, 2, 4))
    results = []
    for attend, precision in (blocked_attention, dtype), (causal_attention, torch.float64):
        leaves = [x.to(precision, copy=True).requires_grad_() for x in inputs]
        out = attend(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, grad.to(precision))])
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= torch.finfo(dtype).eps * exact.norm() + 1e-5


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_computes_the_large_fp32_matmuls_as_torch_does_in_fp64(monkeypatch):
    monkeypatch.setattr(gemm, "_HAS_FASTER_ONEDNN", True)
    inputs = torch.randn(2, 300, 512), torch.randn(512, 512) / 20, torch.randn(600, 512) / 20
    results = []
    for dtype in (torch.float32, torch.float64):
        x, weight, head = leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        with torch.profiler.profile(acc_events=True) as profile:
            loss = summed_cross_entropy(fused_linear(x, weight).flatten(0, 1), head, LABELS)
            results.append([loss, *torch.autograd.grad(loss, leaves)])
        calls = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
        # Forward and dgrad, of the projection and of the head's first chunk. Its second is small.
        assert calls == (4 if dtype == torch.float32 else 0)
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 1e-6 * exact.norm()
