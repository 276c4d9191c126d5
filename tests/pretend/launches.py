"""Runs Triton launches on pretended GPUs through the interpreter. Importing this installs it."""

import copy
import functools
import os
import threading

from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.pretend import interpreter
from tests.pretend.machine import machine, shim

observers = []  # each is told of every launch: (kernel, grid, plain arguments by name)
_one_at_a_time = threading.Lock()  # the interpreter's state is global


def _plain(argument):
    if type(argument) is tuple:
        return tuple(map(_plain, argument))
    if isinstance(argument, TensorDescriptor):
        argument = copy.copy(argument)
        argument.base = _plain(argument.base)
    return getattr(argument, "host", argument)


def _launch(interpret, kernel, *args, grid, warmup, **kwargs):
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    devices = {str(tensor.device) for tensor in interpreter.tensors_in(arguments.values())}
    current = f"cuda:{shim().current_device()}"
    if devices != {current} and not (devices == {"cpu"} and os.environ.get("TRITON_INTERPRET")):
        raise ValueError(
            f"Expected all tensors to be on the same device: {kernel.__name__} is launched on "
            f"{current}, and has {' and '.join(sorted(devices))}"
        )
    arguments = {name: _plain(value) for name, value in arguments.items()}
    grid = tuple(grid(arguments) if callable(grid) else grid)
    if any(size > 65535 for size in grid[1:]):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument: a grid of {grid}")
    for observer in observers:
        observer(kernel, grid, arguments)
    if machine().backing == "cpu":
        with _one_at_a_time:
            interpreter.install()
            interpret(kernel, grid=grid, warmup=warmup, **arguments)


InterpretedFunction.run = functools.partialmethod(
    functools.partial(_launch, InterpretedFunction.run)
)
