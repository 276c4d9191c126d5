"""What a step costs besides its arithmetic and the bytes that it sends."""

from typing import NamedTuple


class Costs(NamedTuple):
    # How often a forward pass goes over the memory of:
    saved: float
    rows: float  # the experts' rows
    weights: float
    logits: float
    # Its operations, for each:
    dense: float  # layer
    sparse: float
    expert: float
    chunk: float  # of a dispatcher
    tensor: float  # that FSDP or the optimizer handles
    # The spread of an expert's load, as a share of the mean.
    spread: float
    # Seconds by which a rank is late for a collective.
    late: float
    # A layer's recompute, over its forward pass.
    again: float
    # The share of a pipeline's bubble that is lost. Cores run faster while their neighbours idle.
    idle: float


COSTS = {
    # Fitted to about 300 timed layouts of six small models, on two ranks, with young routers.
    "cpu": Costs(10, 6, 2, 10, 200, 480, 3.5, 100, 40, spread=0.6, late=3e-4, again=1.3, idle=0.7),
    # Reckoned from the code, with a router that its losses keep in check. None has been measured.
    "cuda": Costs(3, 4, 1, 6, 100, 250, 0, 50, 12, spread=0.2, late=0, again=1, idle=1),
}
