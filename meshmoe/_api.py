"""The functions of the Python API. `train` and `verify` are those that the commands call."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.compose.inherit import pretrained_config
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.run.commands import train, verify

if TYPE_CHECKING:
    from meshmoe.models.decoder import Decoder

__all__ = ["compose", "load_model", "train", "verify"]


def compose(*arguments: str) -> RunConfig:
    """Return the config that `meshmoe train` would run with these overrides and flags."""
    return App("train", arguments).config()


def load_model(path: str | Path, device: str = "cpu", *, trust: Collection[str] = ()) -> "Decoder":
    """Load a model onto one device, unsharded and in fp32.

    `path` is a checkpoint, a run's folder (for its newest checkpoint), or a Hugging Face name or
    folder. `trust` names the custom classes that a checkpoint may import, as `module.Class`.
    """
    import torch

    from meshmoe.models.build import unsharded_model
    from meshmoe.trainer.pretrained.huggingface import HuggingFaceSource
    from meshmoe.trainer.pretrained.saved import load_saved_model
    from meshmoe.trainer.pretrained.source import load_unsharded

    folder = Path(path).expanduser()
    if history.is_checkpoint(folder) or history.saved_steps(folder):
        names = [trust] if isinstance(trust, str) else trust
        checkpoint = history.newest_verified(folder)
        return load_saved_model(checkpoint, torch.device(device), names, "in the argument `trust`")
    config = pretrained_config(str(folder) if folder.is_dir() else str(path))
    source = HuggingFaceSource(config)
    model = unsharded_model(config, torch.device(device), seed=None)
    load_unsharded(model, source)
    return model
