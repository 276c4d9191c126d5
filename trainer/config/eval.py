from dataclasses import dataclass, field

from meshmoe.models.config.fields import (
    Count,
    PathText,
    Whole,
)


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation on data that is not trained on."""

    every: Whole = 100
    """Steps between evaluations; the last step evaluates too. 0: never."""
    batches: Count | None = 4
    """Global batches of each set, spread evenly over it. null: the whole set."""
    sets: dict[str, PathText] = field(default_factory=dict)
    """More sets, as name: path (text or tokens). Logged as `eval_loss/NAME`."""
