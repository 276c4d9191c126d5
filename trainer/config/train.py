from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from meshmoe.models.config.fields import Count, Positive, Size, fixed, free
from meshmoe.trainer.errors import UserError

DEFAULT_STEPS = 150


@dataclass(frozen=True)
class TrainConfig:
    """The run's length and batch. Give one of `steps`, `tokens` and `epochs`."""

    steps: Count | None = free(None)
    """Optimizer steps. With none of the three given, 150."""
    tokens: Count | None = free(None)
    """Train for the whole steps that fit in this many tokens."""
    epochs: Positive | None = free(None)
    """Train for the whole steps that fit in this many passes over the training data."""
    seq_length: Size = fixed(128)
    """Tokens in a sequence. [Trained weights](pretrained.md#defaults) and
    [conversations](data.md#conversations) bring a longer default."""
    global_batch_size: Annotated[int, Ge(1), Le(1 << 18)] = fixed(24)
    """Sequences in a step, over all ranks. Beside such a longer default, 8."""
    micro_batch_size: Count | None = free(None)
    """Sequences in one forward pass of one rank. null: the rank's whole share of the step, or under
    a pipeline the most that makes 4 micro-batches for each of its ranks."""
    max_grad_norm: Positive | None = fixed(1.0)
    """Clip the whole model's gradient to this norm. null: off."""
    freeze: list[str] = fixed([])
    """Patterns of the modules or parameters that stay fixed. One that starts with `!` exempts."""
    max_skipped_steps: Count = free(5)
    """Stop when this many updates in a row are skipped for a non-finite loss or gradient."""
    log_every: Count = free(10)
    """Steps between log lines. The first, the last, evaluated and skipped steps are logged too."""
    compile: bool = free(False)
    """Compile each block's attention, router and dense layers with `torch.compile`."""
    peak_flops: Positive | None = free(None)
    """One rank's peak FLOP/s, for `mfu`. null: the data sheet's, for the GPUs that are known."""

    def __post_init__(self) -> None:
        given = [key for key in ("steps", "tokens", "epochs") if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(
                f"train.{given[0]} and train.{given[1]} both say how long the run is. "
                f"Keep one: add train.{given[1]}=null or train.{given[0]}=null."
            )


def count_steps(train: TrainConfig, samples: int) -> int:
    step_tokens = train.global_batch_size * train.seq_length
    if train.tokens is not None:
        key, tokens = f"train.tokens={train.tokens}", train.tokens
    elif train.epochs is not None:
        key, tokens = (
            f"train.epochs={train.epochs}",
            round(train.epochs * samples * train.seq_length),
        )
    else:
        return train.steps or DEFAULT_STEPS
    if tokens < step_tokens:
        raise UserError(f"{key} is less than one step, which is {step_tokens:,} tokens. Raise it.")
    return tokens // step_tokens
