from dataclasses import dataclass, field

from meshmoe.models.config.fields import Auto, Whole
from meshmoe.trainer.config.fields import Precision


@dataclass(frozen=True)
class FsdpPlanConfig:
    """Which modules are gathered together, when, and in what precision."""

    apply_modules: list[str] = field(default_factory=lambda: ["layers.{*}"])
    """Each match is one FSDP unit. What no unit holds belongs to the root unit."""
    ignored_modules: list[str] = field(default_factory=list)
    """Kept whole on every rank, outside FSDP. Their gradients are summed once a step."""
    hook_modules: list[str] = field(default_factory=list)
    """Enclosing modules whose forward gathers all the units inside them, and then frees them."""
    param_dtype: Precision | Auto = "auto"
    """Precision in which weights are gathered. auto: `precision`."""
    reduce_dtype: Precision = "fp32"
    """Precision in which gradients are summed over ranks."""
    output_dtype: Precision | None = None
    """Cast each unit's output to this, except the loss and the router's. null: no cast."""
    cast_forward_inputs: bool = False
    """Cast each unit's inputs, routing weights included, to `param_dtype`."""
    reshard_after_forward: bool | Auto = "auto"
    """Free a unit's weights between forward and backward. auto: where that saves memory."""
    num_to_forward_prefetch: Whole = 1
    """Units gathered ahead of the one that runs, in the forward pass."""
    num_to_backward_prefetch: Whole = 1
    """The same, in the backward pass."""
    pregather: bool = False
    """Start gathering the root and the first unit before the step's tokens are counted."""
    cpu_offload: bool = False
    """Keep sharded weights, gradients and optimizer state in host memory."""
