"""A real model from the hub. `python -m benchmarks.pretrained` trains it for longer."""

import pytest
import torch
import transformers

from tests.helpers import ROOT
from tests.trainer.weights.helpers import load, trained
from trainer import hub
from trainer.errors import UserError

NAME = "HuggingFaceTB/SmolLM2-135M"

pytestmark = pytest.mark.hub


def test_smollm2_has_transformers_loss_on_real_text():
    try:
        folder = hub.weight_files("model.path", NAME)[0].parent
    except UserError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    text = f"data=text data.path={ROOT}/LICENSE data.shuffle=false train.seq_length=128"
    cheap = "train.global_batch_size=1 train.steps=1 optimizer=sgd train.freeze=[*,!norm]"
    (row,) = trained("run", f"model=pretrained model.path={NAME}", text, cheap)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / hub.TOKENIZER))
    ids = torch.tensor([tokenizer.encode((ROOT / "LICENSE").read_text())[:129]])
    assert row["loss"] == pytest.approx(load(folder)(ids, labels=ids).loss.item(), abs=1e-4)
