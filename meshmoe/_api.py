"""The functions of the Python API. `train` and `verify` are those that the commands call."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from meshmoe.trainer.compose.app import App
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

    from meshmoe.trainer.pretrained.stored import open_model

    names, how = [trust] if isinstance(trust, str) else trust, "in the argument `trust`"
    return open_model(path).load(torch.device(device), torch.float32, names, how)
