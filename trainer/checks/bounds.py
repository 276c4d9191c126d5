"""How far a kernel may be from its fp32 reference.

The reference runs twice: in fp32, and rounding each value that a kernel may store in low precision.
The distance between the two is what that rounding costs on these very inputs, cancellation
included. To first order it is proportional to the unit roundoff u, so a run in bf16 also gives the
figure for fp32. Accumulating n terms in fp32 adds sqrt(n) of fp32's u (Higham and Mary, "A New
Approach to Probabilistic Rounding Error Analysis", 2019).

A tensor is held to this as a whole and by its worst row, so one wrong token among many shows.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.trainer.checks.case import Tensors
from meshmoe.trainer.checks.result import Result, combined

# A kernel rounds at other points than the reference does, so its error is another sample of about
# the same size. FlashAttention's tests allow 2 to 3 times the plain implementation's error too.
MARGIN = 3.0


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def probe_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision to which the second run of the reference rounds."""
    return torch.bfloat16 if dtype == torch.float32 else dtype


class Norms(NamedTuple):
    whole: float
    worst_row: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Norms":
        if not tensor.numel():
            return cls(0.0, 0.0)
        rows = torch.linalg.vector_norm(torch.atleast_1d(tensor), dim=-1).double()
        return cls(*torch.stack([torch.linalg.vector_norm(rows), rows.max()]).tolist())


class Expected(NamedTuple):
    value: Tensor
    size: Norms
    allowed: Norms


def expect(
    exact: Tensor, rounded: Tensor, probe: torch.dtype, dtype: torch.dtype, terms: int
) -> Expected:
    """`rounded` is the reference's result when it rounds to `probe`. Integers must be exact."""
    size = Norms.of(exact.float())
    if not exact.is_floating_point():
        return Expected(exact, size, Norms(0.0, 0.0))
    unit = unit_roundoff(dtype) + math.sqrt(terms) * unit_roundoff(torch.float32)
    sensitivity = (noise / unit_roundoff(probe) for noise in Norms.of(rounded - exact))
    allowed = (MARGIN * unit * (own + more) for own, more in zip(size, sensitivity, strict=True))
    return Expected(exact, size, Norms(*allowed))


def compare(actual: Tensors, expected: Mapping[str, Expected]) -> Result:
    return combined([_compare(name, actual.get(name), one) for name, one in expected.items()])


def _compare(name: str, actual: Tensor | None, expected: Expected) -> Result:
    if actual is None or actual.shape != expected.value.shape:
        found = "missing" if actual is None else f"of shape {tuple(actual.shape)}"
        return Result("wrong", message=f"{name} is {found}, not {tuple(expected.value.shape)}")
    distances = Norms.of(actual.float() - expected.value)
    if not math.isfinite(distances.whole):
        return Result("wrong", message=f"{name} is not finite")
    results = []
    for what, distance, size, allowed in zip(
        (name, f"a row of {name}"), distances, expected.size, expected.allowed, strict=True
    ):
        error, bound = distance / (size or 1.0), allowed / (size or 1.0)
        if distance <= allowed:
            results.append(Result("passed", error, bound))
        else:
            message = f"{what} is off by {error:.1e}, and rounding explains {bound:.1e}"
            results.append(Result("wrong", error, bound, message=message))
    return combined(results)
