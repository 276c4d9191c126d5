"""A checkpoint as a model to use: its settings, its tokenizer, and all of it in one process."""

import torch

from models.build import whole_model
from models.config import ModelConfig
from models.decoder import Decoder
from models.targets import TargetError
from trainer import hub
from trainer.checkpoint.reading import Checkpoint
from trainer.config.schema import parse
from trainer.data.tokenizer import BYTES, tokenizer_files
from trainer.errors import UserError
from trainer.weights.source import Saved, fill_whole


def model_config(checkpoint: Checkpoint) -> ModelConfig:
    return parse(ModelConfig, checkpoint.state.config["model"], "model.")


def saved_tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    if checkpoint.state.tokenizer.get("name") == BYTES:
        return tokenizer_files(BYTES)
    return {name: one for name, one in checkpoint.files.items() if name in hub.TOKENIZER_FILES}


def saved_model(checkpoint: Checkpoint, device: torch.device) -> Decoder:
    try:
        model = whole_model(model_config(checkpoint), device, seed=None)
    except TargetError as error:
        raise UserError(str(error)) from None
    fill_whole(model, Saved(checkpoint))
    return model
