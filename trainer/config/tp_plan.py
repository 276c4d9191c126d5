from dataclasses import dataclass, field

# The only cuts that need no traffic inside the module.
COLUMNS = "q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj"
ROWS = "o_proj", "down_proj"


@dataclass(frozen=True)
class TpPlanConfig:
    """What the tensor axis cuts, besides the vocabulary. See [the axes](axes.md#tensor)."""

    colwise_parallel: list[str] = field(default_factory=lambda: [f"*.{name}" for name in COLUMNS])
    """Projections whose outputs are cut."""
    rowwise_parallel: list[str] = field(default_factory=lambda: [f"*.{name}" for name in ROWS])
    """Projections whose inputs are cut, and whose outputs are added up."""
    sequence_parallel: list[str] = field(
        default_factory=lambda: ["*.attention_norm", "*.ffn_norm", "norm"]
    )
    """Norms that run on a rank's share of the sequence. With none, sequence parallelism is off."""
