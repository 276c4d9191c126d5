"""Derives how far a kernel's result may be from its fp32 reference.

The reference runs twice: once in fp32, and once rounding each value that a kernel may store in low
precision. The distance between the two is the rounding error on these very inputs, cancellation
included. To first order it is proportional to the unit roundoff u, so a run in bf16 also gives the
figure for fp32. Accumulating n terms in fp32 adds sqrt(n) times fp32's u (Higham and Mary, "A New
Approach to Probabilistic Rounding Error Analysis", 2019).

The bound applies to the norm of the full tensor and to its worst row, so that one wrong token among
many is detected.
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
    """Return the largest relative error of rounding a value to `dtype`."""
    return torch.finfo(dtype).eps / 2


def probe_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype to which the second run of the reference rounds."""
    return torch.bfloat16 if dtype == torch.float32 else dtype


class Norms(NamedTuple):
    """The L2 norm of a full tensor, and the largest L2 norm among its rows."""

    total: float
    worst_row: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Norms":
        if not tensor.numel():
            return cls(0.0, 0.0)
        rows = torch.linalg.vector_norm(torch.atleast_1d(tensor), dim=-1).double()
        return cls(*torch.stack([torch.linalg.vector_norm(rows), rows.max()]).tolist())


class Expected(NamedTuple):
    """One tensor of the reference, its norms, and the norms that a kernel's error may reach."""

    value: Tensor
    size: Norms
    allowed: Norms


def expect(
    exact: Tensor, rounded: Tensor, probe: torch.dtype, dtype: torch.dtype, terms: int
) -> Expected:
    """Derive the error bound of one tensor. Integer tensors must match exactly.

    `exact` is the reference's result in fp32, and `rounded` its result when it rounds to `probe`.
    The kernel computes in `dtype`, and accumulates at most `terms` terms into one value.
    """
    size = Norms.of(exact.float())
    if not exact.is_floating_point():
        return Expected(exact, size, Norms(0.0, 0.0))
    unit = unit_roundoff(dtype) + math.sqrt(terms) * unit_roundoff(torch.float32)
    sensitivity = (noise / unit_roundoff(probe) for noise in Norms.of(rounded - exact))
    allowed = (
        MARGIN * unit * (norm + amplified)
        for norm, amplified in zip(size, sensitivity, strict=True)
    )
    return Expected(exact, size, Norms(*allowed))


def compare(actual: Tensors, expected: Mapping[str, Expected]) -> Result:
    """Compare a kernel's outputs and gradients with the reference's, each within its bound."""
    return combined([_compare(name, actual.get(name), wanted) for name, wanted in expected.items()])


def _compare(name: str, actual: Tensor | None, expected: Expected) -> Result:
    if actual is None or actual.shape != expected.value.shape:
        found = "missing" if actual is None else f"of shape {tuple(actual.shape)}"
        return Result("wrong", message=f"{name} is {found}, not {tuple(expected.value.shape)}")
    distances = Norms.of(actual.float() - expected.value)
    if not math.isfinite(distances.total):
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
