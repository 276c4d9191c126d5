"""`torch.compile` as one of an operation's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, as importing the compiler is slow.

    Shapes are static, so that a recomputed forward pass runs the first pass's graph.
    """
    return torch.compile(function, dynamic=False)


def eager_kernel(kernel: str) -> str:
    """Return `kernel`, or "plain" inside a graph, where the compiler fuses the plain form."""
    return "plain" if torch.compiler.is_compiling() else kernel
