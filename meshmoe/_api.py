"""The functions of the Python API. `train` and `verify` are those that the commands call."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.cli.train import train
from meshmoe.trainer.cli.verify import verify
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.compose.loaded import pretrained_config
from meshmoe.trainer.config.run import RunConfig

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

    from meshmoe.models.build import whole_model
    from meshmoe.trainer.pretrained.huggingface import Pretrained
    from meshmoe.trainer.pretrained.saved import saved_model
    from meshmoe.trainer.pretrained.source import fill_whole

    folder = Path(path).expanduser()
    if history.is_checkpoint(folder) or history.saved_steps(folder):
        names = [trust] if isinstance(trust, str) else trust
        checkpoint = history.newest_checked(folder)
        return saved_model(checkpoint, torch.device(device), names, "in the argument `trust`")
    config = pretrained_config(str(folder) if folder.is_dir() else str(path))
    source = Pretrained(config)
    model = whole_model(config, torch.device(device), seed=None)
    fill_whole(model, source)
    return model
