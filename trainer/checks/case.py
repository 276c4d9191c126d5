"""Defines a test case for kernels: one operation at one shape, with its inputs and reference.

A case is plain data, so it can be pickled and sent to the worker process.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# A reference applies this to each value that a kernel may store in low precision. It is either the
# identity, or rounds the value and its gradient to that precision: see `bounds`.
Rounding = Callable[[Tensor], Tensor]


class RandomTensors:
    """Generates a case's inputs on the device, from a fixed seed."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        torch.manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(mean, std)

    def leaf(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        """Return an input whose gradient is checked."""
        return self.normal(*shape, std=std, mean=mean).requires_grad_()

    def uniform(self, *shape: int) -> Tensor:
        """Return fp32 values in [0, 1)."""
        return torch.rand(shape, device=self.device)


class Case(ABC):
    """One operation at one shape. The subclasses are frozen dataclasses, in `cases`."""

    # Outputs that must be accurate to fp32, whatever the precision of the inputs.
    fp32_outputs: ClassVar[tuple[str, ...]] = ()
    bf16_outputs: ClassVar[tuple[str, ...]] = ()  # and likewise, those that are stored in bf16

    @property
    @abstractmethod
    def reduction_length(self) -> int:
        """The largest number of terms that are accumulated into one value, forward or backward."""

    @abstractmethod
    def inputs(self, random: RandomTensors) -> Tensors:
        """Return the inputs by name. The gradients of those that require one are checked."""

    @abstractmethod
    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        """Return a function from inputs to outputs that calls this kernel as the model does."""

    @abstractmethod
    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        """Compute the outputs from fp32 inputs, in plain torch that no kernel shares."""

    def obstacle(self, kernel: str, x: Tensors) -> str | None:
        """Return why the model would not run this kernel on these inputs, or None if it would."""
        return None

    def halved(self) -> Self | None:
        """Return a smaller case, for a device that cannot hold this one's reference."""
        return None
