"""Patches Triton's interpreter, so that it computes what a compiled kernel computes.

The interpreter stores bf16 as uint16, does arithmetic on those bits, and truncates where a GPU
rounds, as it does to FP8. It also follows any pointer. `install()` needs no pretended GPU, only
TRITON_INTERPRET=1.
"""

import bisect
import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

_SELECT_OR_COMPUTE = ["binary_op", "ternary_op", "unary_op", "create_fma", "create_dot"]
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


@functools.cache
def install():
    """Apply the patches, once. It works before or after the kernels are imported."""
    _patch_bf16()
    _patch_scalar_arguments()
    _check_bounds()
    _speed_up()


def _from_bf16(bits):
    return (np.asarray(bits).astype(np.uint32) << 16).view(np.float32)


def _to_bf16(values):
    """Round to nearest, ties to even."""
    values = np.array(values, dtype=np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def _is_bf16(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _is_e4m3(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.float8e4nv


def _upcast(value):
    if _is_e4m3(value):
        return TensorHandle(_E4M3_VALUES[value.data], tl.float32)
    return TensorHandle(_from_bf16(value.data), tl.float32) if _is_bf16(value) else value


def _in_fp32(method):
    @functools.wraps(method)
    def patched(builder, *args):
        if not any(_is_bf16(one) or _is_e4m3(one) for one in args):
            return method(builder, *args)
        result = method(builder, *map(_upcast, args))
        if result.data.dtype == bool or method.__name__ == "create_dot":
            return result
        return TensorHandle(_to_bf16(result.data), tl.bfloat16)

    return patched


def _patch_bf16():
    for name in _SELECT_OR_COMPUTE:
        setattr(InterpreterBuilder, name, _in_fp32(getattr(InterpreterBuilder, name)))
    cast, convert = InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp
    to_tensor = interpreter.ReduceScanOpInterface.to_tensor
    apply = interpreter.ReduceScanOpInterface.apply

    def cast_impl(builder, source, target):
        if target.scalar == tl.bfloat16:
            return TensorHandle(_to_bf16(_upcast(source).data), tl.bfloat16)
        return cast(builder, _upcast(source), target)

    def create_fp_to_fp(builder, source, target, rounding):
        if target.scalar == tl.float8e4nv:  # to the nearest even, and saturating
            values = torch.from_numpy(np.array(_upcast(source).data)).clamp(-448, 448)
            codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
            return TensorHandle(codes.numpy(), tl.float8e4nv)
        if target.scalar == tl.bfloat16 and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
            return cast_impl(builder, source, target)
        if source.dtype.scalar == tl.float8e4nv:
            return cast_impl(builder, source, target)
        return convert(builder, source, target, rounding)

    def reduce_or_scan(op, inputs):
        if not isinstance(inputs, tuple) or all(x.dtype != tl.bfloat16 for x in inputs):
            return apply(op, inputs)
        results = apply(op, tuple(to_tensor(op, *_data_and_type(x)) for x in inputs))
        return tuple(
            out.to(tl.bfloat16) if x.dtype == tl.bfloat16 else out
            for x, out in zip(inputs, results, strict=True)
        )

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp
    InterpreterBuilder.get_bf16 = lambda _, value: TensorHandle(_to_bf16([value]), tl.bfloat16)
    interpreter.ReduceScanOpInterface.apply = reduce_or_scan


def _data_and_type(tensor):
    if tensor.dtype == tl.bfloat16:
        return _from_bf16(tensor.handle.data), tl.float32
    return tensor.handle.data, tensor.dtype


def _patch_scalar_arguments():
    """Pass a Python float as fp32, as a compiled kernel gets it, so that it promotes bf16."""
    convert = interpreter._implicit_cvt

    def implicit_cvt(argument):
        for kind, stored, dtype in (bool, np.bool_, tl.int1), (float, np.float32, tl.float32):
            if isinstance(argument, kind):
                return tl.tensor(TensorHandle(np.array([argument], dtype=stored), dtype), dtype)
        return convert(argument)

    interpreter._implicit_cvt = implicit_cvt


def tensors_in(arguments):
    """Yield the tensors among a launch's arguments, including those behind TMA descriptors."""
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from tensors_in(argument)
        elif isinstance(argument, TensorDescriptor):
            yield argument.base
        elif hasattr(argument, "untyped_storage"):
            yield argument


def _check_bounds():
    """Make an access outside the arguments' memory raise, instead of corrupting the heap."""
    spans = []
    to_host = interpreter.GridExecutor._init_args_hst

    def init_args_hst(executor, args, kwargs):
        args, kwargs = to_host(executor, args, kwargs)
        storages = [tensor.untyped_storage() for tensor in tensors_in([*args, *kwargs.values()])]
        spans[:] = sorted((one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages)
        return args, kwargs

    def inside(low, high):
        index = bisect.bisect_left(spans, (low + 1,)) - 1
        return index >= 0 and high < spans[index][1]

    def check(pointers, mask):
        pointers, mask = np.broadcast_arrays(pointers.data, mask.data)
        used = pointers if mask.all() else pointers[mask.astype(bool)]
        if not used.size or inside(int(used.min()), int(used.max())):
            return
        if not all(inside(one, one) for one in used.ravel().tolist()):
            raise IndexError("an illegal memory access: outside every tensor of the launch")

    def checked(method, pointers_at, mask_at):
        def access(builder, *args, **kwargs):
            check(args[pointers_at], args[mask_at])
            return method(builder, *args, **kwargs)

        return access

    interpreter.GridExecutor._init_args_hst = init_args_hst
    accesses = ("masked_load", 0, 1), ("masked_store", 0, 2), ("atomic_rmw", 1, 3)
    for name, *positions in accesses:
        method = getattr(InterpreterBuilder, f"create_{name}")
        setattr(InterpreterBuilder, f"create_{name}", checked(method, *positions))


def _speed_up():
    """Leave out work that changes no result."""
    builder = interpreter.interpreter_builder
    # It repeats each integer operation in int64, for an assert that only a debug build makes.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_type, known = interpreter._get_np_dtype, {}

    def get_np_dtype(dtype):
        if dtype.name not in known:
            known[dtype.name] = numpy_type(dtype)
        return known[dtype.name]

    # Each call of a device function, tl.sum for one, patches all of triton.language again.
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_lang(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def call(executor, *args, **kwargs):
        scopes.clear()
        return launch(executor, *args, **kwargs)

    interpreter._get_np_dtype = get_np_dtype
    interpreter._patch_lang = patch_lang
    interpreter.GridExecutor.__call__ = call
