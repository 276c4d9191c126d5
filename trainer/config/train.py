"""The training recipe: the run's length and batch, the optimizer, its schedule, and evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Literal

from annotated_types import Ge, Le

from meshmoe.models.config.fields import (
    Auto,
    Count,
    Fraction,
    NonNegative,
    NonNegativeInt,
    PathOrUrl,
    Positive,
    Ratio,
    Size,
    fixed,
    free,
    refuse_unused,
    reported,
)
from meshmoe.trainer.config.batch_sizes import BatchSizes
from meshmoe.trainer.errors import UserError

DEFAULT_STEPS = 150
MUON_ELEMENTS = 1 << 26  # Muon orthogonalises this many at once, which bounds its temporaries
STATE_BLOCK = 16  # elements of an 8-bit optimizer state that share a scale
UPDATE_ELEMENTS = 1 << 22  # `kernels.optimizer=torch` updates this many at once
MAX_BF16_TERMS = 128  # in a bf16 sum. From 256 equal terms on, the next is rounded away.
OFFLOAD_BUFFERS, OFFLOAD_BYTES = 3, 1 << 26  # the device buffers of `optimizer.cpu_offload`


@dataclass(frozen=True)
class TrainConfig:
    """The run's length and batch. Give one of `steps`, `tokens` and `epochs`."""

    steps: Count | None = free(None)
    """Optimizer steps. With none of the three given, 150."""
    tokens: Count | None = free(None)
    """Train for as many full steps as fit in this many tokens."""
    epochs: Positive | None = free(None)
    """Train for as many full steps as fit in this many passes over the training data."""
    seq_length: Size = fixed(128)
    """Tokens in a sequence. [Trained weights](pretrained.md#defaults) and
    [conversations](data.md#conversations) bring a longer default."""
    global_batch_size: Annotated[int, Ge(1), Le(1 << 18)] = fixed(24)
    """Sequences in a step, over all ranks. Where the sequence length has such a longer default,
    8."""
    batch_size_ramp: list[tuple[Count, Count]] = fixed([])
    """For each [step, size], the global batch size up to that step. `global_batch_size` follows the
    last. See [the ramp](training.md#batch-size-ramp)."""
    micro_batch_size: Count | None = free(None)
    """Sequences in one forward pass of one rank. null: the rank's full local batch, or under
    pipeline parallelism the largest size that gives 4 micro-batches for each pipeline rank. Under
    a ramp, the largest up to that which every global batch size can take."""
    max_grad_norm: Positive | None = fixed(1.0)
    """Clip the global gradient norm to this. null: off."""
    freeze: list[str] = fixed([])
    """Patterns of the modules or parameters that are not trained. A pattern that starts with `!`
    exempts its matches."""
    max_skipped_steps: Count = free(5)
    """Stop when this many updates in a row are skipped for a non-finite loss or gradient."""
    log_every: Count = free(10)
    """Steps between log lines. The first, the last, evaluated and skipped steps are logged too."""
    compile: bool = free(False)
    """Compile each block's attention, router and dense layers with `torch.compile`."""
    peak_flops: Positive | None = free(None)
    """One rank's peak FLOP/s, for `mfu`. null: the data sheet's figure, if the GPU is known."""

    def __post_init__(self) -> None:
        given = [key for key in ("steps", "tokens", "epochs") if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(
                f"train.{given[0]} and train.{given[1]} both say how long the run is. "
                f"Keep one: add train.{given[1]}=null or train.{given[0]}=null."
            )
        for (step, _), (following, _) in pairwise(self.batch_size_ramp):
            if following <= step:
                raise ValueError(
                    f"train.batch_size_ramp has step {following} after step {step}. Each entry is "
                    "[last step, global batch size], and the steps must rise."
                )

    @property
    def batch_sizes(self) -> BatchSizes:
        """The global batch size of each step."""
        return BatchSizes(self.global_batch_size, self.batch_size_ramp)


def count_steps(train: TrainConfig, samples: int, ramp_offset: int = 0) -> int:
    """Return the run's length in optimizer steps. An epoch has `samples` sequences.

    `ramp_offset` is how many more of them a branch has trained on than its batch sizes imply.
    """
    step_tokens = train.batch_sizes.at(1) * train.seq_length
    if train.tokens is not None:
        key, tokens = f"train.tokens={train.tokens}", train.tokens
    elif train.epochs is not None:
        key = f"train.epochs={train.epochs}"
        tokens = round(train.epochs * samples * train.seq_length)
    else:
        return train.steps or DEFAULT_STEPS
    if tokens < step_tokens:
        raise UserError(f"{key} is less than one step, which is {step_tokens:,} tokens. Raise it.")
    return max(1, train.batch_sizes.steps_within(tokens // train.seq_length - ramp_offset))


@dataclass(frozen=True)
class OptimizerConfig:
    """The update rule, and [how its state is stored](memory.md)."""

    kind: Literal["adamw", "sgd", "muon"] = "adamw"
    """Set by the preset."""
    lr: NonNegative = 0.003
    """Peak learning rate. `model.base_lr` and [trained weights](pretrained.md#defaults) change this
    default."""
    vision_lr: Positive | None = None
    """The vision encoder's peak learning rate, on the same schedule. null: `lr`."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: Fraction = 0.0
    """Momentum of SGD and of Muon. `optimizer=muon` sets it to 0.95."""
    weight_decay: NonNegative = 0.1
    """Weight decay. `optimizer=sgd` sets it to 0."""
    no_decay: list[str] = field(default_factory=lambda: ["*norm"])
    """Patterns of the modules or parameters that get no weight decay."""
    state_dtype: Literal["fp32", "bf16", "int8"] = reported("fp32")
    """How AdamW's moments and the momentum are stored. Below fp32 they round stochastically."""
    master_dtype: Literal["fp32", "bf16"] = reported("fp32")
    """How trained weights and their gradients are stored. bf16 weights round stochastically."""
    reuse_fp32_param: bool = free(False)
    """Let a weight's bf16 copy be the upper half of its fp32 master, which stays exact."""
    cpu_offload: Ratio = free(0.0)
    """The fraction of the optimizer state that is kept in host memory."""

    @property
    def has_state(self) -> bool:
        return self.kind != "sgd" or self.momentum > 0

    @property
    def rounds(self) -> bool:
        """Whether the update stores anything in fewer than 32 bits."""
        return (self.state_dtype, self.master_dtype) != ("fp32", "fp32")

    def is_in_blocks(self, shape: Sequence[int]) -> bool:
        """Return whether the states of a parameter of this global shape have 8 bits.

        A vector's stay in bf16, as FSDP would cut its blocks. So do those whose rows end mid-block.
        """
        return self.state_dtype == "int8" and len(shape) > 1 and shape[-1] % STATE_BLOCK == 0

    def state_element_bytes(self, shape: Sequence[int]) -> float:
        """Return the bytes of one element of one state, with its part of a block's bf16 scale."""
        if self.is_in_blocks(shape):
            return 1 + 2 / STATE_BLOCK
        return 4 if self.state_dtype == "fp32" else 2

    def require_whole_blocks(self, what: str, shape: Sequence[int], columns: int) -> None:
        """Refuse a shard of a trained parameter whose `columns` end inside an 8-bit block."""
        if self.is_in_blocks(shape) and columns % STATE_BLOCK:
            raise UserError(
                f"optimizer.state_dtype=int8 keeps blocks of {STATE_BLOCK} columns, and this "
                f"layout leaves a rank {columns} of the {shape[-1]} of {what}. Use less tensor or "
                "expert tensor parallelism, or optimizer.state_dtype=bf16."
            )

    def require_few_micro_batches(self, count: int) -> None:
        """Refuse so many micro-batches in a step that a bf16 gradient would lose the last ones."""
        if self.master_dtype == "bf16" and count > MAX_BF16_TERMS:
            raise UserError(
                f"optimizer.master_dtype=bf16 sums gradients in bf16, which takes {MAX_BF16_TERMS} "
                f"micro-batches at most, and a rank has {count:,}. Raise train.micro_batch_size, "
                "or use optimizer.master_dtype=fp32."
            )

    def __post_init__(self) -> None:
        unused = {"adamw": ["momentum"], "sgd": ["betas", "eps"], "muon": []}[self.kind]
        refuse_unused(self, "optimizer", unused, f"with optimizer={self.kind}. Leave it out")
        if not self.has_state:
            reason = "with optimizer=sgd, which has no state without optimizer.momentum"
            refuse_unused(self, "optimizer", ["state_dtype", "cpu_offload"], reason)
        if self.master_dtype == "bf16":
            reason = "with optimizer.master_dtype=bf16, which keeps no fp32 master"
            refuse_unused(self, "optimizer", ["reuse_fp32_param"], reason)
        if self.vision_lr and not self.lr:
            raise ValueError(
                "optimizer.vision_lr follows the schedule of optimizer.lr, which is 0. To train "
                "only the encoder, use 'train.freeze=[*,!vision]'."
            )


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning-rate schedule. See [training](training.md#schedules).

    Under a batch-size ramp, a step here is the tokens of one `train.global_batch_size`.
    """

    kind: Literal["cosine", "wsd", "constant"] = "cosine"
    """Set by the preset."""
    warmup_steps: NonNegativeInt = 10
    """Steps over which the learning rate rises linearly to its peak. For trained weights, a tenth
    of the run, up to 100."""
    decay_steps: Count | None = None
    """Length of the decay. null: all steps after the warm-up for `cosine`, the last fifth for
    `wsd`."""
    decay_shape: Literal["cosine", "linear", "sqrt"] | None = None
    """The decay's curve. null: cosine for `cosine`, linear for `wsd`."""
    min_lr_ratio: Ratio = 0.1
    """The final learning rate, as a fraction of the peak."""

    def __post_init__(self) -> None:
        if self.kind == "constant":
            decay = ["decay_steps", "decay_shape", "min_lr_ratio"]
            refuse_unused(self, "schedule", decay, "with schedule=constant, which never decays")


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation on held-out data."""

    every: NonNegativeInt = 100
    """Steps between evaluations; the last step evaluates too. 0: never."""
    batches: Count | None = 4
    """Global batches from each set, spread evenly over it. null: the entire set."""
    sets: dict[str, PathOrUrl] = field(default_factory=dict)
    """More sets, as name: path (text or tokens). Logged as `eval_loss/NAME`."""
    at_start: bool | Auto = "auto"
    """Evaluate before the first step too, and log that as step 0. auto: in a fine-tune."""
    prompts: list[str] = field(default_factory=list)
    """Questions that the model answers at each evaluation: greedily, and through the chat template
    if its tokenizer has one."""
    max_new_tokens: Annotated[int, Ge(1), Le(1 << 15)] = 64
    """The longest answer to one of those."""

    def __post_init__(self) -> None:
        if not self.prompts:
            refuse_unused(self, "eval", ["max_new_tokens"], "without eval.prompts")
        if not all(prompt.strip() for prompt in self.prompts):
            raise ValueError("eval.prompts holds an empty prompt. Take it out.")
