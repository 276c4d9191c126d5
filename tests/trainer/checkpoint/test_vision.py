"""A run with images saves, resumes and reports, under either `vision_plan`."""

import json
import math
from pathlib import Path

import pytest
import torch

import meshmoe
from meshmoe.trainer.cli.main import main
from tests.helpers import ROOT, column, compose, small_run
from tests.images import image_corpus
from tests.trainer.parallel.test_vision import APART, ENCODER, V_TP

RUN = f"{ENCODER} train.global_batch_size=4 schedule=constant"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = image_corpus(tmp_path_factory.mktemp("data") / "images")
    return f"data=mixture data.sources.a.path={folder} data.sources.b.path={ROOT}/LICENSE"


def encoder_of(run):
    return dict(meshmoe.load_model(run).vision.named_parameters())


def test_a_resume_is_bit_for_bit(mixture):
    whole = small_run(RUN, mixture, "train.steps=3 run_dir=whole")
    small_run(RUN, mixture, "train.steps=1 run_dir=parts")
    parts = small_run(RUN, mixture, "train.steps=3 run_dir=parts")
    assert column(parts, "loss") == column(whole, "loss") and all(column(whole, "images"))
    torch.testing.assert_close(encoder_of("parts"), encoder_of("whole"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_checkpoint_moves_between_the_plans(mixture, capsys):
    whole = small_run(RUN, mixture, "train.steps=4 run_dir=whole")
    small_run(RUN, mixture, f"train.steps=2 run_dir=moved parallel=pp2_fsdp {V_TP}=2")
    moved = small_run(RUN, mixture, f"train.steps=4 run_dir=moved {APART}=2")
    assert column(moved, "images") == column(whole, "images")
    for key in ("loss", "grad_norm"):
        assert column(moved, key) == pytest.approx(column(whole, key), rel=1e-4)
    assert "vision   ranks 1-2: " in capsys.readouterr().out
    assert main(["report", "moved", "--out", "page.html"]) == 0
    page = Path("page.html").read_text()
    assert "<td>vision</td><td>ranks 1-2</td>" in page and 'id="vision_imbalance"' in page


def test_text_alone_leaves_the_encoder_as_it_was(mixture):
    text = f"data=text data.path={ROOT}/LICENSE model.vocab_size=262"
    small_run(RUN, text, "train.steps=1 run_dir=first")
    small_run(RUN, text, "train.steps=2 run_dir=later checkpoint.resume_from=first")
    torch.testing.assert_close(encoder_of("later"), encoder_of("first"), rtol=0, atol=0)


def test_eval_scores_dpo_with_the_references_own_encoder():
    data = f"data=tokens data.path={image_corpus('pairs', rows=100, pairs=True)} objective=dpo"
    rows = small_run(RUN, data, "train.freeze=[*,!vision] optimizer.lr=0.02 eval.every=3 run_dir=a")
    assert main(["eval", "a", "--json", "scores.json"]) == 0
    scores = json.loads(Path("scores.json").read_text())
    assert scores["eval_loss"] == pytest.approx(rows[-1]["eval_loss"]) != pytest.approx(math.log(2))


def test_an_encoder_can_be_left_out_and_added(mixture):
    assert not compose("model=tiny_vl model.vision.num_layers=0").model.vision
    small_run(RUN, mixture, "train.steps=1 run_dir=a")
    text = f"data=text data.path={ROOT}/LICENSE model.vision.num_layers=0"
    small_run(text, "checkpoint.init_from=a train.steps=1 run_dir=b")
    assert meshmoe.load_model("b").vision is None
    small_run(RUN, mixture, "checkpoint.init_from=b train.steps=1 optimizer.lr=0 run_dir=c")
    dropped, added = (meshmoe.load_model(run) for run in "bc")
    assert added.vision is not None and added.embed.weight.equal(dropped.embed.weight)
