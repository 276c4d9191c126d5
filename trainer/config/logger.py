from dataclasses import dataclass, field
from typing import Literal

from meshmoe.models.config.fields import refuse_idle


@dataclass(frozen=True)
class LoggerConfig:
    """Where metrics go, besides the console and `metrics.jsonl`."""

    kind: Literal["console", "wandb", "tensorboard"] = "console"
    """Set by the preset."""
    project: str = "meshmoe"
    """The wandb project."""
    entity: str | None = None
    """The wandb team or user. null: your default."""
    name: str | None = None
    """The run's name in wandb. null: its folder's. In a sweep, the swept values follow it."""
    group: str | None = None
    """The run's group in wandb. null: in a sweep, the name of the sweep's folder."""
    tags: list[str] = field(default_factory=list)
    """The run's tags in wandb."""

    def __post_init__(self) -> None:
        if self.kind != "wandb":
            keys = ["project", "entity", "name", "group", "tags"]
            refuse_idle(self, "logger", keys, f"with logger={self.kind}. Use logger=wandb")
