"""Trains in one process, with bf16 matmuls and attention on torch's fp32 CPU kernels.

    python -m benchmarks.upcast precision=bf16 ...

Operands and results are still rounded to bf16, and sums are in fp32, as on a tensor core. On a CPU
without bf16 instructions, torch's own bf16 matmul is tens of times slower.
"""

import sys
import warnings
from functools import partial
from typing import Any

import torch

from meshmoe.trainer.cli.main import main

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_MATMULS = "mm", "mm.out", "addmm", "addmm_", "addmm.out", "bmm", "baddbmm"


def _upcast(value: Any) -> Any:
    return value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value


def _call_in_fp32(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *args, **kwargs)
    out = args[0] if name.endswith("_") else kwargs.get("out")
    result = kernel.call_boxed(
        keys, *map(_upcast, args), **{key: _upcast(value) for key, value in kwargs.items()}
    )
    if name == _ATTENTION:
        return result[0].bfloat16(), result[1]  # the logsumexp is in fp32
    if isinstance(result, tuple):
        return tuple(grad.bfloat16() for grad in result)
    return result.bfloat16() if out is None else out.resize_as_(result).copy_(result)


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in (*_MATMULS, _ATTENTION, f"{_ATTENTION}_backward"):
            call = partial(_call_in_fp32, name, torch.library.get_kernel(f"aten::{name}", "CPU"))
            library.impl(name, call, "CPU", with_keyset=True)
    sys.exit(main(["train", *sys.argv[1:]]))
