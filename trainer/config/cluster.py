from dataclasses import dataclass

from meshmoe.models.config.fields import (
    Auto,
    Count,
    PathText,
    Positive,
    Whole,
)
from meshmoe.trainer.config.fields import Ranks


@dataclass(frozen=True)
class ClusterConfig:
    """The machines that the [planner](planning.md) plans for. Only it reads these keys."""

    gpu: str | None = None
    """The GPUs' name. null: this machine's devices, or those of `calibration`."""
    nodes: Ranks | Auto = "auto"
    """auto: the launcher's, else the fewest that `parallel.world_size` or the pins need."""
    devices_per_node: Ranks | Auto = "auto"
    """Ranks on a node. auto: every visible GPU, else the fewest CPU ranks that the pins need."""
    memory_bytes: Count | Auto = "auto"
    """One device's memory. auto: a GPU's own, or a rank's share of the host's."""
    reserved_bytes: Whole | Auto = "auto"
    """Of that, what a plan leaves free. auto: 5%, and on a GPU 3 GiB more (a tenth at most)."""
    flops: Positive | None = None
    """A device's peak FLOP/s in 16 bits. null, here and in the next four: measure it."""
    fp32_flops: Positive | None = None
    """The same in fp32."""
    memory_bandwidth: Positive | None = None
    """Peak bytes a second between a device and its memory."""
    node_bandwidth: Positive | None = None
    """Peak bytes a second that a device sends to others of its node."""
    network_bandwidth: Positive | None = None
    """Peak bytes a second that a device sends to other nodes."""
    calibration: PathText | None = None
    """A file from `meshmoe plan +calibrate=FILE`. What it has measured replaces the peaks."""
