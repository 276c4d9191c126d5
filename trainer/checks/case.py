"""One operation at one shape. A case is plain data, so it can be sent to another process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# Marks a value that a kernel may store in low precision. Its gradient may be stored so too.
Stored = Callable[[Tensor], Tensor]


class Draw:
    """Makes the same random tensors every time, on the device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        torch.manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(mean, std)

    def leaf(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        """Return an input whose gradient is checked."""
        return self.normal(*shape, std=std, mean=mean).requires_grad_()

    def uniform(self, *shape: int) -> Tensor:
        """In fp32."""
        return torch.rand(shape, device=self.device)


class Case(ABC):
    # Outputs that must be accurate to fp32, whatever the precision of the inputs.
    fp32_outputs: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def longest_sum(self) -> int:
        """The most terms that are accumulated into one value, forward or backward."""

    @abstractmethod
    def inputs(self, draw: Draw) -> Tensors: ...

    @abstractmethod
    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        """Return the model's own call of this kernel, from inputs to outputs."""

    @abstractmethod
    def reference(self, x: Tensors, stored: Stored) -> Tensors:
        """Compute the outputs from fp32 inputs, in plain torch that no kernel shares."""

    def obstacle(self, kernel: str, x: Tensors) -> str | None:
        """Return why the model would not run this kernel on these inputs, or None if it would."""
        return None

    def halved(self) -> Self | None:
        """Return a smaller case, for a device that cannot hold this one's reference."""
        return None
