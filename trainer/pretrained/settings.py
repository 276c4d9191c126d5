"""Reads a Hugging Face model's config.json as our settings. It needs no torch."""

from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.hf_config import UnsupportedConfig
from meshmoe.models.families.registry import read_config
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.config.schema import parse, set_keys, validate_key
from meshmoe.trainer.errors import UserError

KEY = "model.path"


def pretrained_config(name: str, revision: str | None = None) -> ModelConfig:
    """Return the model config of a Hugging Face name or folder."""
    settings = pretrained_settings(validate_key(KEY, name), revision, ignored=[])
    values: dict[str, Any] = {}
    set_keys(values, settings | {KEY: name})
    return parse(ModelConfig, values["model"], "model.")


def pretrained_settings(name: str, revision: str | None, ignored: list[str]) -> dict[str, Any]:
    """Return the dotted keys that a Hugging Face model's config, processor and tokenizer imply."""
    commit = hub.resolve_commit(KEY, name, revision)
    folder = hub.model_folder(KEY, name, commit)
    file = folder / hub.CONFIG
    if not file.exists():
        message = f"{KEY}: {name} has no {hub.CONFIG}."
        if history.is_checkpoint(folder) or history.saved_steps(folder):
            message += " For a meshmoe run or checkpoint, use checkpoint.init_from."
        if (folder / "adapter_config.json").exists():
            message += " It is a PEFT adapter: give it as lora.path, beside its base."
        raise UserError(message)
    try:
        model = read_config(hub.read_json(KEY, file), ignored)
    except UnsupportedConfig as error:
        raise UserError(f"{KEY}: {name}'s {hub.CONFIG} {error}") from None
    if model.get("vision.num_layers"):
        model |= _processor_settings(name, commit, model, ignored)
    settings = {f"model.{key}": value for key, value in model.items()}
    settings["model.revision"] = commit
    if any((folder / file_name).exists() for file_name in hub.TOKENIZER_FILES):
        settings["data.tokenizer"] = name
    return settings


def _processor_settings(
    name: str, commit: str | None, model: dict[str, Any], ignored: list[str]
) -> dict[str, Any]:
    from meshmoe.trainer.pretrained import image_processor  # late, as it imports numpy

    documents = image_processor.read_documents(KEY, name, commit)
    try:
        return image_processor.read_processor(documents, f"{KEY}: {name}", model, ignored)
    except UnsupportedConfig as error:
        raise UserError(f"{KEY}: {name}'s image processor {error}") from None
