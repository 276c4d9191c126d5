"""Rounds the reference's weights and optimizer state as `optimizer.*_dtype` stores them.

The reference updates in fp32 with torch's optimizers, and then rounds each unsharded tensor with
the noise of its global indices. A layout whose noise or blocks followed its shards would differ by
a full rounding error. A correct one differs only where its last fp32 bits tip a rounding.
"""

import math

import torch
from torch import Tensor

from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim.rounding import noise, noise_key
from meshmoe.trainer.optim.state import Stored, zero_state

_FP32_ERROR = 2.0**-20  # of an update, relative to the tensor's norm
_MAX_SPACING = 2.0**-6  # between two stored values, relative to the tensor's largest
_MARGIN = 5.0


class StorageRounding:
    """Rounds tensors in place, and keeps how far a correct layout's may then be from each."""

    def __init__(self, config: OptimizerConfig, seed: int) -> None:
        self._config, self._seed, self.updates = config, seed, 0
        self.bounds: dict[tuple[str, str], float] = {}  # by parameter, and `weight` or a state

    def round(self, tensor: Tensor, parameter: str, role: str, error: float = 0.0) -> None:
        """Round a weight or a state. A layout's fp32 values may be `error` further from these."""
        if role == "weight":
            like = Stored(tensor.new_empty(0, dtype=torch.bfloat16))
        else:
            like = zero_state(role, [0], tensor.shape, self._config, tensor.device)
        exact, key = tensor.detach().view(-1), noise_key(self._seed, parameter, role)
        indices = torch.arange(len(exact), device=exact.device)
        bits = noise(key, indices.new_tensor(self.updates), indices)
        rounded = like.encoded(exact, bits).decode()
        # An element that is d away tips with probability d / spacing, and then by the spacing. So
        # the squared distance is about d x spacing. In a small tensor, allow for two that tip.
        distance = error + _FP32_ERROR * float(exact.norm())
        tipped = _MARGIN * math.sqrt(distance * float((rounded - exact).norm()))
        self.bounds[parameter, role] = tipped + 2 * _MAX_SPACING * float(exact.abs().max())
        exact.copy_(rounded)
