"""Packed documents give the loss and gradients of the separate documents, in any layout."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from meshmoe.models.attention.mixer import Documents
from meshmoe.models.attention.sdpa import causal_attention
from meshmoe.models.build import unsharded_model
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.context.attention import varlen_attention
from meshmoe.trainer.verify.compare import compare
from meshmoe.trainer.verify.reference import Reference
from tests.helpers import CPU, assert_within_bounds, small_job
from tests.trainer.parallel.context.helpers import LATENT
from tests.trainer.parallel.helpers import PP, RING, TP, ULYSSES, graphs_and_report

# The load-balancing loss is per sequence by design, so separate documents would change it.
NO_AUX_LOSSES = "model.moe.balance_loss_weight=0 model.moe.z_loss_weight=0 model.init_std=0.1"


def separate_documents(job, batch):
    """Run each document separately. One starts after an end-of-text token or at a user's turn."""
    model, losses = unsharded_model(job.config.model, CPU, job.config.seed), []
    for tokens, labels in zip(batch.tokens, batch.labels, strict=True):
        after_an_end = (tokens[:-1] == 0).nonzero()[:, 0] + 1
        edges = sorted({*after_an_end.tolist(), *(tokens == 1).nonzero()[::2, 0].tolist()} - {0})
        for document, targets in zip(
            tokens.tensor_split(edges), labels.tensor_split(edges), strict=True
        ):
            assert targets[:-1].tolist() == document[1:].where(targets[:-1] >= 0, -100).tolist()
            assert document[-1] != 0 or targets[-1] == -100
            losses.append(
                F.cross_entropy(model.logits(document[None])[0], targets, reduction="sum")
            )
    assert len(losses) > 2 * len(batch.tokens)
    loss = sum(losses) / (batch.labels >= 0).sum()
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["", "model.sliding_window=5", LATENT])
def test_packed_documents_match_separate_documents(data, model):
    job = small_job(data, NO_AUX_LOSSES, model)
    (batch,) = Loader(402, 4, 4, 0, 1, CPU, True).training(open_corpus(job.config).train, 0, 0)
    loss, gradients = separate_documents(job, batch)
    reference = Reference(job.config, CPU)
    assert reference.backward([batch]).losses["loss"] == pytest.approx(loss, abs=1e-5)
    assert_within_bounds(reference.gradients(), gradients)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, f"{RING}=2 router=sigmoid_bias model.moe.router.jitter=0.1"),
        (2, f"{ULYSSES}=2 recompute_plan=selective"),
        (4, f"{RING}=4 model.sliding_window=11 recompute_plan=full"),
        (4, f"{RING}=2 {ULYSSES}=2 parallel.expert_parallel_size=2"),
        (4, f"{TP}=2 {PP}=2 {LATENT}"),
    ],
)
def test_every_axis_learns_what_one_process_learns(ranks, data, size, layout):
    report = ranks(size, compare, small_job(data, layout, "model.init_std=0.1"), CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
def test_new_document_boundaries_do_not_recompile(ranks, data):
    job = small_job(data, "train.compile=true eval.every=1 train.micro_batch_size=1")
    ((graphs, report),) = ranks(1, graphs_and_report, job)
    # The router, and then a block and its attention, each split around the attention kernel.
    assert graphs == 1 + 2 * 2
    assert report.passed, "\n".join(report.lines())


def largest_second_dimension(job):
    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.ndim > 1:
                self.largest = max(self.largest, sorted(out.shape)[-2])
            return out

    run = build(job, CPU)
    with Watch() as watch:
        run.stepper.backward(run.batches(1))
    return watch.largest


def test_no_tensor_is_quadratic_in_the_sequence_length(ranks, data):
    job = small_job(data, "train.seq_length=1024 train.global_batch_size=2")
    assert ranks(1, largest_second_dimension, job)[0] < 512  # the logits, by the padded vocabulary


def attention_inputs(device, dtype):
    starts = torch.rand(3, 200, generator=torch.Generator().manual_seed(0)) < 0.03
    documents = Documents(starts)
    documents.offsets = documents.offsets.to(device)
    shapes = [(3, heads, 200, 16) for heads in (4, 2, 2)]
    return documents, [torch.randn(s).to(device, dtype).requires_grad_() for s in shapes]


@pytest.mark.parametrize("window", [None, 9])
def test_varlen_attention_runs_on_meta_tensors(window):
    documents, inputs = attention_inputs("meta", torch.bfloat16)
    out = varlen_attention(*inputs, window, documents)
    grads = torch.autograd.grad(out.sum(), inputs)
    assert [x.shape for x in (out, *grads)] == [x.shape for x in (inputs[0], *inputs)]


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 9])
def test_varlen_attention_matches_the_reference_on_a_gpu(window):
    documents, inputs = attention_inputs("cuda", torch.float16)
    ours = varlen_attention(*inputs, window, documents).float()
    expected_out = causal_attention(*(x.float() for x in inputs), window, documents)
    grad_out = torch.randn_like(expected_out)
    both = ([out, *torch.autograd.grad(out, inputs, grad_out)] for out in (ours, expected_out))
    for actual, expected in zip(*both, strict=True):
        assert (actual - expected).norm() < 3e-3 * expected.norm()
