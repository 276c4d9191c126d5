"""The `lora` and `objective` sections: which weights a run trains, and what it minimises."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le

from meshmoe.models.config.fields import (
    Auto,
    PathOrUrl,
    Positive,
    fixed,
    free,
    refuse_unused,
    reported,
)

ALL_LAYERS = "layers.{*}"


@dataclass(frozen=True)
class LoraConfig:
    """[Low-rank adapters](fine-tuning.md#lora) on a frozen base model (LoRA; Hu et al., 2021)."""

    apply_modules: list[str] = fixed([])
    """Set by the preset. The linear layers and the experts in these modules get adapters."""
    rank: Annotated[int, Ge(1), Le(1024)] = fixed(16)
    """The rank of each adapter. Each expert has its own."""
    alpha: Positive = fixed(32.0)
    """An adapter's output is multiplied by `alpha / rank`."""
    base_dtype: Literal["bf16", "nf4"] | Auto = fixed("auto")
    """How the frozen matrices are stored. auto: in the run's precision. nf4: in 4 bits (QLoRA)."""
    path: PathOrUrl | None = reported(None)
    """The folder of a PEFT adapter to start from. It brings its rank and alpha."""
    base_path: PathOrUrl | None = free(None)
    """Where the base model of the run's checkpoint is now, if it has moved."""

    def __post_init__(self) -> None:
        if not self.apply_modules:
            keys = ["rank", "alpha", "base_dtype", "path"]
            refuse_unused(self, "lora", keys, "without adapters. Add lora=all")

    def __bool__(self) -> bool:
        return bool(self.apply_modules)


@dataclass(frozen=True)
class ObjectiveConfig:
    """What a step minimises, which is logged as `loss`. See [fine-tuning](fine-tuning.md)."""

    kind: Literal["lm", "dpo", "distill"] = fixed("lm")
    """Set by the preset."""
    beta: Positive = fixed(0.1)
    """dpo: scales the rewards. A larger one keeps the model closer to its reference."""
    teacher: PathOrUrl | None = free(None)
    """distill: a Hugging Face name or folder, or a checkpoint. A resumed run recognises it by its
    checksums."""
    temperature: Positive = fixed(1.0)
    """distill: divides both models' logits in the KL divergence."""
    weight: Annotated[float, Gt(0), Le(1)] = fixed(0.5)
    """distill: the weight of the KL divergence. The cross-entropy gets the rest."""

    def __post_init__(self) -> None:
        unused = [] if self.kind == "dpo" else ["beta"]
        unused += [] if self.kind == "distill" else ["teacher", "temperature", "weight"]
        refuse_unused(self, "objective", unused, f"with objective={self.kind}. Leave it out")
        if self.kind == "distill" and self.teacher is None:
            raise ValueError("objective=distill needs objective.teacher: a model or a checkpoint.")
