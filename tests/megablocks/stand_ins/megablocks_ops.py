"""In torch, the four routines of MegaBlocks' CUDA extension that its dropless layer calls."""

import torch
from megablocks.backend import kernels
from triton.runtime import Autotuner

# The interpreter cannot time a kernel, and an autotuner with one config does not try.
for kernel in vars(kernels).values():
    if isinstance(kernel, Autotuner):
        kernel.configs = kernel.configs[:1]


def sort(values, end_bit, sorted_out, order_out):
    result = values.sort(stable=True)
    sorted_out.copy_(result.values)
    order_out.copy_(result.indices)


def histogram(values, bins):
    return torch.bincount(values, minlength=bins).int()


def inclusive_cumsum(values, dim, out):
    out.copy_(values.cumsum(dim))


def replicate_forward(values, ends, out):
    out.copy_(values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)), dim=1))
