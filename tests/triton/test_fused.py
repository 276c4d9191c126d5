"""The fused norm, RoPE, permute and cross-entropy against fp64 reference implementations."""

import pytest
import torch
from torch.nn import functional as F

pytest.importorskip("triton")

from meshmoe.models.build import unsharded_model, use_kernels
from meshmoe.models.config import KernelsConfig, ModelConfig, MoEConfig
from meshmoe.models.kernels import loss
from meshmoe.models.kernels.norms import add_rms_norm, rms_norm
from meshmoe.models.kernels.rope import apply_rope, qk_norm_rope
from meshmoe.trainer.parallel.expert.routing import plan_permutation
from tests.triton.helpers import DTYPES, check_against

EPS = 0.01
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def draw(device, dtype, *shapes):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).to(device, dtype) for shape in shapes]


def reference_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


@each_dtype
@pytest.mark.parametrize("shape", [(2, 5, 24), (3, 13, 1030)])
def test_rms_norm_of_a_slice_and_after_an_add(device, dtype, shape):
    x, update, weight = draw(device, dtype, shape, shape, shape[-1:])
    check_against(
        lambda x, w: reference_norm(x[..., 3:], w),
        lambda x, w: rms_norm(x[..., 3:], w, EPS, "triton"),
        [x, weight[3:]],
    )
    check_against(
        lambda x, update, w: (x + update, reference_norm(x + update, w)),
        lambda x, update, w: add_rms_norm(x, update, w, EPS, "triton"),
        [x, update, weight],
    )


def tables(device, dtype, batch, length, size):
    (angles,) = draw(device, torch.float32, (batch, length, 1, size // 2))
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def reference_rope(x, cos, sin):
    """As a rotation of complex numbers."""
    rotation = torch.complex(cos.double(), sin.double()).chunk(2, -1)[1]
    return torch.cat(torch.view_as_real(torch.complex(*x.chunk(2, -1)) * rotation).unbind(-1), -1)


@each_dtype
@pytest.mark.parametrize("normed", [True, False])
@pytest.mark.parametrize(("batch_of_tables", "length", "size"), [(1, 7, 12), (2, 53, 128)])
def test_qk_norm_with_rope(device, dtype, normed, batch_of_tables, length, size):
    heads, rotation = [3, 1, 1], tables(device, dtype, batch_of_tables, length, size)
    inputs = draw(device, dtype, (2, length, 5, size), (size,), (size,))

    def reference(qkv, *weights):
        q, k, v = qkv.split(heads, 2)
        if weights:
            q, k = map(reference_norm, (q, k), weights)
        return reference_rope(q, *rotation), reference_rope(k, *rotation), v

    def kernel(qkv, *weights):
        return qk_norm_rope(qkv, heads, *weights or (None, None), EPS, *rotation, "triton")

    def heads_first(function):  # as attention takes them, which gives strided gradients
        return lambda *inputs: [part.transpose(1, 2) for part in function(*inputs)]

    check_against(heads_first(reference), heads_first(kernel), inputs if normed else inputs[:1])


def test_rope_of_part_of_a_head(device):
    rotation = tables(device, torch.float32, 1, 5, 8)
    check_against(
        lambda x: reference_rope(x[..., 6:], *rotation),
        lambda x: apply_rope(x[..., 6:], *rotation, "triton"),
        draw(device, torch.float32, (2, 5, 3, 14)),
    )


@pytest.mark.parametrize(
    ("tokens", "ranks", "width", "dtype"),
    [(1, 2, 4, torch.float32), (700, 5, 6, torch.float16), (37, 8, 520, torch.bfloat16)],
)
def test_permute_gives_a_row_for_each_rank_that_a_token_visits(device, tokens, ranks, width, dtype):
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(-1, 3 * (ranks - 1), (tokens, 4), generator=random)  # none to the last rank
    visits = [(r, t) for r in range(ranks) for t in range(tokens) if (ids[t] // 3 == r).any()]
    rank_of_row, token_of_row = torch.tensor(visits, device=device).T
    plan = plan_permutation(ids.to(device), 3, ranks, "triton")
    counts = [[int((rank_of_row == r).sum()), int((ids // 3 == r).sum())] for r in range(ranks)]
    assert plan.counts.tolist() == counts
    row_map = plan.row_map(len(visits))
    check_against(
        lambda x, rows: (x[token_of_row], torch.zeros_like(x).index_add(0, token_of_row, rows)),
        lambda x, rows: (row_map.permute(x), row_map.unpermute(rows)),
        draw(device, dtype, (tokens, width), (len(visits), width)),
    )


def test_permute_of_no_tokens(device):
    plan = plan_permutation(torch.zeros(0, 2, dtype=torch.int64, device=device), 3, 2, "triton")
    assert plan.counts.tolist() == [[0, 0], [0, 0]]
    assert plan.row_map(0).permute(torch.zeros(0, 8, device=device)).shape == (0, 8)


def loss_inputs(device, dtype, vocabulary):
    x, weight = draw(device, dtype, (21, 16), (vocabulary, 16))
    labels = torch.randint(vocabulary, (21,), generator=torch.Generator().manual_seed(0))
    labels[[1, 20]], labels[2], labels[3] = loss.IGNORED_LABEL, 0, vocabulary - 1
    labels = labels.to(device)
    return [x, weight / 4], labels, lambda x, w: F.cross_entropy(x @ w.T, labels, reduction="sum")


@each_dtype
@pytest.mark.parametrize(
    ("vocabulary", "grads_in_forward"), [(50, True), (50, False), (4100, True)]
)
def test_cross_entropy(device, monkeypatch, dtype, vocabulary, grads_in_forward):
    monkeypatch.setattr(loss, "loss_chunk", lambda **_: 8)
    inputs, labels, reference = loss_inputs(device, dtype, vocabulary)
    check_against(
        reference,
        lambda x, w: loss.summed_cross_entropy(
            x, w, labels, grads_in_forward=grads_in_forward, kernel="triton"
        ),
        inputs,
    )


def test_cross_entropy_over_vocabulary_shards_with_padding(device):
    inputs, labels, reference = loss_inputs(device, torch.float32, 50)

    def sharded(x, weight):
        shards = F.pad(weight, (0, 0, 0, 46), value=9.0).split(32)  # the last is all padding
        total = 0
        for index, shard in enumerate(shards):
            first, rows = 32 * index, [32, 18, 0][index]
            others = torch.cat([weight[:first], weight[first + rows :]])
            join = (x @ others.T).detach().logsumexp(-1).logaddexp
            vocabulary_shard = loss.VocabShard(first, rows, join)
            total += loss.summed_cross_entropy(x, shard, labels, vocabulary_shard, kernel="triton")
        return total

    check_against(reference, sharded, inputs)


@pytest.mark.parametrize("name", ["ffn_norm", "attention.q_norm"])
def test_a_fused_kernel_does_not_bypass_a_users_hook(device, name):
    config = ModelConfig(vocab_size=32, hidden_size=32, num_layers=1, moe=MoEConfig(num_experts=0))
    model, calls = unsharded_model(config, torch.device(device), 0), []
    use_kernels(model, KernelsConfig(norm="triton", rope="triton"))
    model.layers["0"].get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    model.logits(torch.zeros(1, 4, dtype=torch.long, device=device))
    assert calls == [name]
