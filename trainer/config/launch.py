from dataclasses import dataclass

from meshmoe.models.config.fields import Whole


@dataclass(frozen=True)
class LaunchConfig:
    """The ranks that meshmoe starts itself. See [failures](checkpoints.md#failures)."""

    max_restarts: Whole = 0
    """How often the ranks are started again, from the last checkpoint, after one dies or hangs."""
