"""DPO and distillation, beside plain implementations over transformers."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from meshmoe.models.kernels.loss import Teacher, summed_cross_entropy
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.errors import UserError
from tests.helpers import CPU, PAIRS, assert_within_bounds, column, small_run
from tests.trainer.checkpoint.helpers import flip_a_bit, killed_before_the_last_save, run, tensors
from tests.trainer.pretrained.helpers import (
    NO_ROUTER_LOSS,
    exported,
    job_for,
    load,
    save,
    trained,
    transformers_loss,
)

SGD = f"optimizer=sgd optimizer.lr=0.3 train.max_grad_norm=null {NO_ROUTER_LOSS}"


def assert_same_updates(folder, model):
    """Compare what the run and `model` have added to the source's weights."""
    start = load("source").state_dict()
    ours, theirs = (
        {name: weight - start[name] for name, weight in one.state_dict().items()}
        for one in (load(exported(folder)), model)
    )
    assert_within_bounds(ours, theirs)


def pairs_of_step(job, step):
    """Yield each pair as its two conversations, each with the positions that are its answer."""
    loader = Loader(260, 4, 4, 0, 1, CPU)
    (batch,) = loader.training(open_corpus(job.config).train, 4 * step, job.config.seed)
    for tokens, labels, mask in zip(batch.tokens, batch.labels, batch.token_mask, strict=True):
        texts = [b"user" + text for text in bytes(tokens[mask].tolist()).split(b"user")[1:]]
        answers = labels[mask].split(list(map(len, texts)))
        sides = [(torch.tensor(list(t)), a) for t, a in zip(texts, answers, strict=True)]
        yield from zip(sides[::2], sides[1::2], strict=True)


def log_prob(model, tokens, labels):
    return -F.cross_entropy(model(tokens[None]).logits[0], labels, reduction="sum")


def test_dpo_takes_the_steps_of_a_plain_implementation():
    folder, settings = save("mixtral"), f"objective=dpo objective.beta=0.2 {PAIRS}"
    rows = trained("run", f"model.path={folder}", settings, SGD)
    model, reference, job = load(folder), load(folder), job_for(folder, settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step, row in enumerate(rows):
        rewards = [
            torch.stack([log_prob(model, *one) - log_prob(reference, *one) for one in pair])
            for pair in pairs_of_step(job, step)
        ]
        margins = 0.2 * torch.stack(rewards) @ torch.tensor([1.0, -1.0])
        (loss := -F.logsigmoid(margins).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        accuracy = (margins > 0).float().mean().item() if step else 0.5
        actual = [row[key] for key in ("loss", "reward_margin", "reward_accuracy")]
        assert actual == pytest.approx([loss.item(), margins.mean().item(), accuracy], abs=1e-5)
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert_same_updates("run", model)


@pytest.mark.parametrize("lora", ["lora=none", "lora=all"])
def test_dpos_reference_survives_a_resume(lora):
    settings = f"objective=dpo {PAIRS} optimizer.lr=0.01", lora
    expected = run("whole", *settings)
    assert run(killed_before_the_last_save("whole", "cut"), *settings) == expected
    copied = [name for name in tensors("cut/checkpoints/step-000006") if "reference/" in name]
    assert any(name.endswith("w_in") for name in copied) == (lora == "lora=none")


def test_distillation_takes_the_steps_of_a_plain_implementation():
    folder, teacher = save("mixtral"), load(save("gemma4_text", "teacher", hidden_size=24))
    settings = "objective=distill objective.teacher=teacher objective.temperature=2"
    rows = trained("run", f"model.path={folder}", settings, "objective.weight=0.7", SGD)
    model, job = load(folder), job_for(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step, row in enumerate(rows, 1):
        lm_loss, logits = transformers_loss(model, job, step)
        targets = transformers_loss(teacher, job, step)[1].detach()
        student, targets = ((one / 2).log_softmax(-1).flatten(0, 1) for one in (logits, targets))
        divergence = F.kl_div(student, targets, reduction="batchmean", log_target=True)
        (loss := 0.3 * lm_loss + 0.7 * 4 * divergence).backward()
        optimizer.step()
        optimizer.zero_grad()
        actual = [row[key] for key in ("loss", "lm_loss", "kl_divergence")]
        assert actual == pytest.approx([loss.item(), lm_loss.item(), divergence.item()], abs=1e-5)
    assert_same_updates("run", model)


def test_distillation_never_holds_full_logits():
    tokens, vocabulary = 2048, 500
    x, weight = (torch.randn(n, 4, requires_grad=True) for n in (tokens, vocabulary))
    teacher = Teacher(torch.randn(tokens, 6), torch.randn(vocabulary, 6), None, 2, 0.5, print)
    with torch.profiler.profile(profile_memory=True) as profile:
        summed_cross_entropy(x, weight, torch.zeros(tokens).long(), teacher=teacher).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 4 * tokens * vocabulary / 8


def test_a_resumed_run_refuses_a_changed_teacher():
    save("llama", "teacher", vocab_size=256, bos_token_id=0, eos_token_id=1)
    settings = "objective=distill objective.teacher=teacher run_dir=run"
    small_run(settings, "train.steps=1")
    assert column(small_run(settings, "train.steps=2"), "step") == [1, 2]
    flip_a_bit(Path("teacher/model.safetensors"))
    with pytest.raises(UserError, match="The teacher has changed"):
        small_run(settings)
