"""A checkpoint as a model to use: its settings, its tokenizer, and all of it in one process."""

import json
from collections.abc import Collection

import torch

from meshmoe.models.build import whole_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.decoder import Decoder
from meshmoe.models.targets import TargetError
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import SOURCE
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.schema import parse
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer, tokenizer_files
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.source import Saved, fill_whole


def model_config(checkpoint: Checkpoint) -> ModelConfig:
    return parse(ModelConfig, checkpoint.state.config["model"], "model.")


def saved_tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    if checkpoint.state.tokenizer.get("name") == BYTES:
        return tokenizer_files(BYTES)
    return {name: one for name, one in checkpoint.files.items() if name in hub.TOKENIZER_FILES}


def stop_tokens(checkpoint: Checkpoint) -> list[int]:
    """Return the ids that end generation: the loaded model's, and those that the run has taught."""
    files, ids = checkpoint.files, list[int]()
    source = json.loads(files.get(SOURCE, b"{}")).get("config", {})
    for settings in (source, json.loads(files.get(hub.GENERATION, b"{}"))):
        given = settings.get("eos_token_id")
        ids += given if isinstance(given, list) else [] if given is None else [given]
    if not ids and hub.TOKENIZER in (files := saved_tokenizer_files(checkpoint)):
        tokenizer = Tokenizer(files, str(checkpoint.folder))
        if (eos := tokenizer.id_of(tokenizer.marks.get("eos_token", ""))) is not None:
            ids.append(eos)
    return list(dict.fromkeys([*ids, *checkpoint.state.tokenizer.get("stop_tokens", [])]))


def saved_model(
    checkpoint: Checkpoint, device: torch.device, trusted: Collection[str], how_to_trust: str
) -> Decoder:
    """Load a checkpoint's model. A class of a user's own is imported only if it is `trusted`."""
    config = model_config(checkpoint)
    for target in (config._target_, config.moe.router._target_):
        if target is not None and target not in trusted:
            raise UserError(
                f"{checkpoint.folder} needs the class {target!r}, and importing that runs its "
                f"code. If you trust it, name it {how_to_trust}."
            )
    try:
        model = whole_model(config, device, seed=None)
    except TargetError as error:
        raise UserError(str(error)) from None
    fill_whole(model, Saved(checkpoint))
    return model
