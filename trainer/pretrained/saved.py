"""Reads a checkpoint as a model to use: its config, its tokenizer, and its unsharded weights."""

import json
from collections.abc import Collection
from typing import Any

import torch

from meshmoe.models.build import unsharded_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.decoder import Decoder
from meshmoe.models.targets import TargetError
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import SOURCE
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.schema import parse
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer, tokenizer_files
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.source import CheckpointSource, load_unsharded


def model_config(checkpoint: Checkpoint) -> ModelConfig:
    """Return the config of the checkpoint's model."""
    return parse(ModelConfig, checkpoint.state.config["model"], "model.")


def json_asset(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """Return a JSON file that the checkpoint carries, or {} if it has none of that name."""
    return json.loads(checkpoint.read_assets().get(name, b"{}"))


def saved_tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the files of the run's tokenizer. For a run on bytes, they are generated."""
    if checkpoint.state.tokenizer.get("name") == BYTES:
        return tokenizer_files(BYTES)
    assets = checkpoint.read_assets()
    return {name: content for name, content in assets.items() if name in hub.TOKENIZER_FILES}


def stop_tokens(checkpoint: Checkpoint) -> list[int]:
    """Return the ids that end generation: the loaded model's, then those of the training data."""
    ids: list[int] = []
    source_config = json_asset(checkpoint, SOURCE).get("config", {})
    text_config = source_config.get("text_config") or {}
    for config in (source_config, text_config, json_asset(checkpoint, hub.GENERATION)):
        eos = config.get("eos_token_id")
        if isinstance(eos, list):
            ids += eos
        elif eos is not None:
            ids.append(eos)
    if not ids and hub.TOKENIZER in (files := saved_tokenizer_files(checkpoint)):
        tokenizer = Tokenizer(files, str(checkpoint.folder))
        if (eos := tokenizer.id_of(tokenizer.special_tokens_map.get("eos_token", ""))) is not None:
            ids.append(eos)
    return list(dict.fromkeys([*ids, *checkpoint.state.tokenizer.get("stop_tokens", [])]))


def load_saved_model(
    checkpoint: Checkpoint, device: torch.device, trusted: Collection[str], how_to_trust: str
) -> Decoder:
    """Load a checkpoint's model, unsharded and in fp32.

    A custom class that its config names is imported only if it is `trusted`. Otherwise the error
    ends in `how_to_trust`.
    """
    config = model_config(checkpoint)
    for target in (config._target_, config.moe.router._target_):
        if target is not None and target not in trusted:
            raise UserError(
                f"{checkpoint.folder} needs the class {target!r}, and importing that runs its "
                f"code. If you trust it, name it {how_to_trust}."
            )
    try:
        model = unsharded_model(config, device, seed=None)
    except TargetError as error:
        raise UserError(str(error)) from None
    load_unsharded(model, CheckpointSource(checkpoint))
    return model
