"""Reads a checkpoint as a model to use: its config, its tokenizer and its end tokens."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import SOURCE
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.fine_tuning import LoraConfig
from meshmoe.trainer.config.schema import parse
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer, tokenizer_files


def model_config(checkpoint: Checkpoint) -> ModelConfig:
    """Return the config of the checkpoint's model."""
    return parse(ModelConfig, checkpoint.state.config["model"], "model.")


def lora_config(checkpoint: Checkpoint) -> LoraConfig:
    """Return the config of the checkpoint's adapters."""
    return parse(LoraConfig, checkpoint.state.config.get("lora", {}), "lora.")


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
    configs = (
        json_asset(checkpoint, SOURCE).get("config", {}),
        json_asset(checkpoint, hub.GENERATION),
    )
    ids = end_tokens(configs, saved_tokenizer_files(checkpoint), str(checkpoint.folder))
    return list(dict.fromkeys([*ids, *checkpoint.state.tokenizer.get("stop_tokens", [])]))


def end_tokens(
    configs: Sequence[Mapping[str, Any]], tokenizer_files: Mapping[str, bytes], name: str
) -> list[int]:
    """Return the EOS ids in a model's config and generation config, or else its tokenizer's."""
    ids: list[int] = []
    for config in (one for outer in configs for one in (outer, outer.get("text_config") or {})):
        eos = config.get("eos_token_id")
        if isinstance(eos, list):
            ids += eos
        elif eos is not None:
            ids.append(eos)
    if not ids and hub.TOKENIZER in tokenizer_files:
        tokenizer = Tokenizer(tokenizer_files, name)
        if (eos := tokenizer.id_of(tokenizer.special_tokens_map.get("eos_token", ""))) is not None:
            ids.append(eos)
    return ids
