from pathlib import Path
from typing import TYPE_CHECKING

from trainer.checkpoint import history
from trainer.commands.compose.app import App
from trainer.commands.train import train
from trainer.commands.verify import verify
from trainer.config.run import RunConfig

if TYPE_CHECKING:
    from models.decoder import Decoder

__all__ = ["compose", "load_model", "train", "verify"]


def compose(*arguments: str) -> RunConfig:
    """The config that `meshmoe train` would run, given these overrides and flags."""
    return App("train", arguments).config()


def load_model(path: str | Path, device: str = "cpu") -> "Decoder":
    """A checkpoint, a run's newest, or a Hugging Face name or folder: whole, and in fp32."""
    import torch

    from models.build import whole_model
    from trainer.weights.pretrained import Pretrained
    from trainer.weights.saved import saved_model
    from trainer.weights.source import fill_whole

    folder = Path(path).expanduser()
    if history.is_checkpoint(folder) or history.saved_steps(folder):
        return saved_model(history.newest_checked(folder), torch.device(device))
    config = compose(f"model.path={path}").model
    source, model = Pretrained(config), whole_model(config, torch.device(device), seed=None)
    fill_whole(model, source)
    return model
