"""Runs one kernel on one case, forward and backward, against the reference, and times it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from meshmoe.models.config.fields import Precision
from meshmoe.trainer.checks import bounds
from meshmoe.trainer.checks.case import Case, RandomTensors, Tensors
from meshmoe.trainer.checks.devices import best_seconds
from meshmoe.trainer.checks.result import Result, combined
from meshmoe.trainer.parallel.fsdp.units import DTYPES


class Problem:
    """A case's inputs on a device, with the reference's results and their error bounds."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype) -> None:
        self.case, self.device, self.dtype = case, device, dtype
        self._random, self._grad_outputs = RandomTensors(device, dtype), Tensors()
        self.inputs = case.inputs(self._random)
        probe = bounds.probe_dtype(dtype)
        exact = self._reference(lambda x: x)
        rounded = self._reference(lambda x: x.to(probe).float())
        self.expected = {}
        for name, value in exact.items():
            accuracy = torch.float32 if name in case.fp32_outputs else dtype
            accuracy = torch.bfloat16 if name in case.bf16_outputs else accuracy
            self.expected[name] = bounds.expect(
                value, rounded.pop(name), probe, accuracy, case.reduction_length
            )

    def _reference(self, rounded: Callable[[Tensor], Tensor]) -> Tensors:
        inputs = {
            name: x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for name, x in self.inputs.items()
        }
        return self.forward_and_backward(lambda x: self.case.reference(x, rounded), inputs)

    def forward_and_backward(self, call: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        """Return the outputs, and each input's gradient as `grad_NAME`."""
        outputs = call(inputs)
        results = {name: out.detach() for name, out in outputs.items()}
        leaves = {name: x for name, x in inputs.items() if x.requires_grad}
        roots = {name: out for name, out in outputs.items() if out.requires_grad}
        if roots:
            # The reference and every kernel must get the same random output gradients.
            for name, out in roots.items():
                if name not in self._grad_outputs:
                    self._grad_outputs[name] = self._random.normal(*out.shape)
            grad_outputs = [self._grad_outputs[name].to(out.dtype) for name, out in roots.items()]
            grads = torch.autograd.grad([*roots.values()], [*leaves.values()], grad_outputs)
            results |= {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return results

    def check(self, kernel: str, *, timed: bool) -> Result:
        """Compare a kernel with the reference. If it passes and `timed` is set, also time it."""
        if obstacle := self.case.obstacle(kernel, self.inputs):
            return Result("skipped", message=obstacle)
        call = self.case.bind(kernel, self.device)

        def run() -> Tensors:
            return self.forward_and_backward(call, self.inputs)

        first = bounds.compare(run(), self.expected)
        if not (timed and first.passed):
            return first
        seconds = best_seconds(run, self.device)
        # A race, or state that is left over from an earlier call, may show only now.
        return combined([replace(first, seconds=seconds), bounds.compare(run(), self.expected)])


@dataclass(frozen=True)
class KernelCheck:
    """A task for a `Worker`: check one kernel on one case."""

    case: Case
    kernel: str
    precision: Precision
    timed: bool = True

    # The kernels of one case come one after another, and share its reference.
    _latest: ClassVar[dict[str, Problem]] = {}

    def __call__(self, device: torch.device) -> Result:
        key = repr((self.case, self.precision, device))
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = _largest_that_fits(self.case, device, DTYPES[self.precision])
        return self._latest[key].check(self.kernel, timed=self.timed)


def _largest_that_fits(case: Case, device: torch.device, dtype: torch.dtype) -> Problem:
    """Build the problem, halving the case until its reference fits in the device's memory."""
    while True:
        try:
            return Problem(case, device, dtype)
        except torch.OutOfMemoryError:
            if (smaller := case.halved()) is None:
                raise
            case = smaller
