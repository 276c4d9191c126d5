"""Builds `update.c` for this CPU, and calls it.

In torch's own operations, an 8-bit update takes a hundred passes over each chunk. The build takes
under a second, so each process makes its own, and no binary can outlive the CPU that it suits.
"""

import ctypes
import functools
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, get_args

import torch

from meshmoe.trainer.optim.kernels.update import Chunk, Rule, Update
from meshmoe.trainer.optim.state import Stored

_FORMATS = torch.float32, torch.bfloat16, torch.int8, torch.uint8
_FLAGS = [
    *("-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math"),
    "-ffp-contract=off",  # so that the vector and the scalar loops round alike
    "-fopenmp" if sys.platform == "linux" else "-fopenmp-simd",
    *(["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
]


class _Stored(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("format", ctypes.c_int32),
        ("key", ctypes.c_uint32),
    )


class _Update(ctypes.Structure):
    _fields_ = (("rule", ctypes.c_int32), ("coefficients", ctypes.c_float * 7))


@functools.cache
def _function() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("update.c"), Path(folder, "update.so")
        command = [os.environ.get("CC", "cc"), *_FLAGS, str(source), "-o", str(library), "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True)
        function = ctypes.CDLL(str(library)).update
    pointer, int32, int64 = ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64
    function.argtypes, function.restype = (
        [_Update, pointer, pointer, int32, int32, *[int64] * 5],
        None,
    )
    return function


def build_failure() -> str | None:
    """Build the kernel, and return why that failed, or None."""
    try:
        _function()
    except subprocess.CalledProcessError as error:
        return f"{error.cmd[0]} said: {error.stderr.strip().partition(chr(10))[0]}"
    except OSError as error:
        return str(error)
    return None


def update(step: Update, chunk: Chunk) -> None:
    """Update the chunk in place, or leave it as it is if the step is skipped."""
    stored = [Stored(chunk.grad), Stored(chunk.weight), *chunk.states]
    tensors = (_Stored * len(stored))()
    for n, ((values, scales), key) in enumerate(zip(stored, (0, *chunk.keys), strict=True)):
        assert values.is_cpu and values.is_contiguous() and len(values) == len(chunk.weight)
        scales_at = None if scales is None else scales.data_ptr()
        tensors[n] = _Stored(values.data_ptr(), scales_at, _FORMATS.index(values.dtype), key)
    betas = step.beta1, step.beta2, 1 - step.beta1, 1 - step.beta2
    _function()(
        _Update(get_args(Rule).index(step.rule), (step.lr, step.weight_decay, *betas, step.eps)),
        *(step.on_device.data_ptr(), tensors, len(chunk.states), torch.get_num_threads()),
        *(len(chunk.weight), chunk.start, *chunk.indices),
    )
