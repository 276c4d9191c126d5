"""Mixtures: the proportions, resuming with other weights, and evaluation by source."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.resume import agree_on_start
from tests.helpers import CPU, ROOT, column, compose, small_config, small_job, small_run

SIZES = {"a": 400, "b": 30, "c": 200}
MASKED = f"data.sources.b.path={ROOT}/conf data.tokenizer=bytes data.mask_documents=true"
FIRSTS = {"a": 0, "b": 400, "c": 500}


def mixture(**weights):
    """Every token of a source's sample i is that source's first id plus i."""
    settings = ["data=mixture data.eval_fraction=0 model.vocab_size=700"]
    for name, weight in weights.items():
        np.save(path := Path(f"{name}.npy").absolute(), numbered(name))
        settings += [f"data.sources.{name}.path={path} data.sources.{name}.weight={weight}"]
    return " ".join(settings)


def numbered(name):
    return FIRSTS[name] + np.append(np.arange(SIZES[name]).repeat(16), 0)


def source_of(sample):
    return "a" if sample < 400 else "b" if sample < 500 else "c"


def draw_samples(settings, first, count):
    config = small_config(settings)
    return (
        open_corpus(config).train.draw(np.arange(first, first + count), 0, 700).ids[:, 0].tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 12_345, 10**15])
def test_weights_hold_over_any_window_and_each_source_has_its_own_epochs(first):
    samples = draw_samples(settings := mixture(a=0.55, b=0.3, c=0.15), first, 2000)
    for start, length in ((0, 2000), (7, 100), (1001, 20)):
        counts = Counter(map(source_of, samples[start : start + length]))
        assert counts == {"a": length * 55 // 100, "b": length * 3 // 10, "c": length * 15 // 100}
    visits = Counter(samples)
    assert {visits[400 + n] for n in range(30)} <= ({20} if not first else {19, 20, 21})
    assert [draw_samples(settings, first + n, 1)[0] for n in (0, 5, 1999)] == [
        samples[n] for n in (0, 5, 1999)
    ]
    assert draw_samples(mixture(c=3, b=6, a=11), first, 50) == samples[:50]


def samples_ahead(job):
    live = build(job, CPU)
    live = replace(live, start=agree_on_start(job, live.corpus).position)
    steps = range(live.start.step + 1, job.steps + 1)
    return [
        [n for batch in live.batches(step) for n in batch.tokens[:, 0].tolist()] for step in steps
    ]


@pytest.mark.slow
def test_resumed_at_another_data_size_it_reads_the_same_samples_in_the_same_order(ranks, tmp_path):
    settings = mixture(a=5, b=1.5, c=0.7), f"run_dir={tmp_path}/run"
    small_run(*settings)
    later = small_job(*settings, "parallel.world_size=3 train.steps=7")
    steps = zip(*ranks(3, samples_ahead, later), strict=True)
    ahead = [sample for step in steps for local in step for sample in local]
    assert ahead == draw_samples(settings[0], 3 * 24, 4 * 24)


@pytest.mark.slow
def test_a_changed_mixture_resumes_from_each_count_and_repeats_nothing(ranks, tmp_path, capsys):
    alone = mixture(a=1).replace("data=mixture", "data=tokens").replace("sources.a.path", "path")
    phases = [alone.rpartition(" ")[0], mixture(a=1, c=2), mixture(c=1), mixture(a=5, c=1)]
    seen = []
    for number, phase in enumerate(phases, 1):
        settings = phase, f"run_dir={tmp_path}/run train.steps={2 * number}"
        (steps,) = ranks(1, samples_ahead, small_job(*settings))
        seen += [sample for step in steps for sample in step]
        small_run(*settings)
    assert [n for n in seen if n < 400] == draw_samples(mixture(a=1), 0, 48 + 16 + 40)
    assert [n for n in seen if n >= 400] == draw_samples(mixture(c=1), 0, 32 + 48 + 8)
    assert len(set(seen)) == len(seen)
    printed = capsys.readouterr().out
    assert printed.count("read from its start") == 1
    assert "data.sources.c.weight: 2.0 -> 1.0" in printed
    assert "83.3%" in printed and "6.4K tokens to train on, 0.26 epochs" in printed


@pytest.mark.slow
def test_each_source_has_its_own_evaluation_loss():
    settings = "data.eval_fraction=0.2 eval.every=3 optimizer.lr=0"
    row = small_run(mixture(a=3, b=1), settings)[-1]
    assert row["eval_loss"] == pytest.approx(0.75 * row["eval_loss/a"] + 0.25 * row["eval_loss/b"])
    alone = small_run("data=tokens data.path=b.npy model.vocab_size=700", settings)
    assert column(alone, "eval_loss")[-1] == row["eval_loss/b"] != row["eval_loss/a"]


def test_sources_as_people_type_them():
    typed = "data=mixture +data.sources.web.path=~/a,b data.sources.web.weight=1e-1"
    sources = compose(typed, "data.sources.2024={path:b}").data.sources
    assert (sources["web"].path, sources["web"].weight) == (f"{Path.home()}/a,b", 0.1)
    assert (sources["2024"].path, sources["2024"].weight) == ("b", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "needs a source"),
        ("data.sources.a.weight=2", r"data\.sources\.a\.path is not set"),
        ("data.sources.a={path:x,wieght:2}", "Each has a `path` and a `weight`"),
        ("data.sources.a={path:x,weight:-1}", r"data\.sources\.a\.weight cannot be -1"),
        ("data.sources.a.path=gone", "gone does not exist"),
        ("data.sources.a.path=x eval.sets.a=y", "would both log eval_loss/a"),
        ("data.sources.a.path=a.npy data.sources.b.path=a.txt", "is text, but data.tokenizer"),
        (f"data.sources.a.path=a.npy {MASKED}", r"a\.npy does not say where its documents end"),
        ("data.sources.a.path=a.jsonl", "Run `meshmoe prepare`"),
    ],
)
def test_a_bad_mixture_is_refused(settings, message):
    np.save("a.npy", numbered("a"))
    for name in ("a.txt", "a.jsonl"):
        Path(name).write_text("text")
    with pytest.raises(UserError, match=message):
        small_job("data=mixture", settings)
