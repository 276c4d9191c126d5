"""Emulates on CPU tensors the operators that only CUDA has, or that have other rules there."""

import functools

import torch

from tests.pretend.machine import machine
from tests.pretend.syncs import host_waits

aten = torch.ops.aten
LOW_PRECISION = torch.bfloat16, torch.float16
EMULATED = {}


def emulates(*ops):
    """Return a decorator that registers a function as the emulation of these operators."""

    def register(function):
        EMULATED.update(dict.fromkeys(ops, function))
        return function

    return register


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def poison(tensor):
    """Fill uninitialised floats with NaN: a GPU's allocator hands out used memory."""
    if tensor.is_floating_point() and tensor.is_cpu and tensor.numel():
        tensor.untyped_storage().fill_(0xFF)
    return tensor


def _with_out_dtype(op, *args, out=None, **kwargs):
    *tensors, dtype = args
    given = tensors[-1].dtype
    require(tensors[-2].dtype == given, f"{op}: the matrices must have the same dtype")
    require(
        dtype == given or (dtype == torch.float32 and given in LOW_PRECISION),
        f"{op}: out_dtype must be the inputs' dtype, or fp32 for bf16 and fp16 inputs",
    )
    require(tensors[0].dtype in (given, dtype), f"{op}: self must have the dtype of mat1 or out")
    require(out is None or out.dtype == dtype, f"{op}: out must have out_dtype")
    compute_dtype = torch.promote_types(dtype, torch.float32)
    result = op(*(tensor.to(compute_dtype) for tensor in tensors), **kwargs).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _in_fp32(op, *args, **kwargs):
    """Tensor cores accumulate in fp32. Most CPUs are also far slower in low precision."""
    dtypes = {tensor.dtype for tensor in args}
    if len(dtypes) > 1 or args[0].dtype not in LOW_PRECISION:
        return op(*args, **kwargs)
    return op(*(tensor.float() for tensor in args), **kwargs).to(args[0].dtype)


for _op in aten.mm, aten.bmm, aten.addmm, aten.baddbmm:
    EMULATED[_op.default] = functools.partial(_in_fp32, _op.default)
    emulates(_op.dtype, _op.dtype_out)(functools.partial(_with_out_dtype, _op.default))


def _require_fp8_operands(a, b, out_dtype):
    require(machine().card.capability >= (8, 9), "scaled matmuls need sm89 or later")
    require(a.dtype == b.dtype == torch.float8_e4m3fn, "scaled matmul: expected e4m3")
    require(a.stride(-1) == 1 and b.stride(-2) == 1, "scaled matmul: expected row x column major")
    require(b.shape[-2] % 16 == 0 == b.shape[-1] % 16, "scaled matmul: sizes must divide by 16")
    require(out_dtype == torch.bfloat16, "scaled matmul: row and block scales need a bf16 output")


@emulates(aten._scaled_mm.default)
def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, fast=False):
    _require_fp8_operands(a, b, out_dtype)
    (m, k), n = a.shape, b.shape[1]
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        require(scale_a.is_contiguous() and scale_b.is_contiguous(), "row scales are strided")
    else:
        require(machine().card.capability == (9, 0), "block scales need sm90")
        shapes = (m, k // 128), (k // 128, n // 128)
        require((scale_a.shape, scale_b.shape) == shapes, "invalid scaling configuration")
        require(scale_a.T.is_contiguous() and scale_b.T.is_contiguous(), "block scales' strides")
        scale_a = scale_a.repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


@emulates(aten._scaled_grouped_mm.default)
def scaled_grouped_mm(a, b, scale_a, scale_b, offs, bias=None, scale=None, out_dtype=None):
    _require_fp8_operands(a, b, out_dtype)
    require(machine().card.capability == (9, 0), "scaled_grouped_mm: row scales need sm90")
    shapes = (len(a),), (len(b), b.shape[2])
    require((scale_a.shape, scale_b.shape) == shapes, "scaled_grouped_mm: the scales' shapes")
    require(scale_a.is_contiguous() and scale_b.stride(1) == 1, "the scales are strided")
    a, b = a.float() * scale_a[:, None], b.float() * scale_b[:, None]
    return grouped_mm(a.bfloat16(), b.bfloat16(), offs)


@emulates(aten._grouped_mm.default)
def grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """The CPU's kernel has CUDA's rules for dtypes and strides, but takes any address."""
    require(a.dtype == b.dtype, "grouped_mm: the matrices must have the same dtype")
    aligned = all(matrix.data_ptr() % 16 == 0 for matrix in (a, b))
    require(aligned, "grouped_mm: expected data_ptr to be aligned to 16 bytes")
    if offs is not None and (a.dtype != torch.bfloat16 or machine().card.capability < (9, 0)):
        host_waits("grouped_mm, which loops over the groups unless it has bf16 on sm90")
    else:
        require(len(a if offs is None else offs) < 1024, "grouped_mm: more than 1023 groups")
    out = aten._grouped_mm(a, b, offs, bias, out_dtype)
    if a.ndim == 2 and b.ndim == 3 and out.is_cpu:
        out[int(offs[-1]) :] = torch.nan  # left unwritten
    return out


@emulates(aten._fused_rms_norm.default)
def rms_norm(x, shape, weight, eps):
    upcast = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(upcast.dtype).eps if eps is None else eps
    rstd = (upcast.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (upcast * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


@emulates(aten._fused_rms_norm_backward.default)
def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    normed, grad = x * rstd, grad.to(rstd.dtype)
    scaled = grad if weight is None else grad * weight
    projection = (scaled * normed).mean(tuple(range(-len(shape), 0)), keepdim=True)
    grads = (scaled - normed * projection) * rstd, (grad * normed).reshape(-1, *shape).sum(0)
    return tuple(one.to(x.dtype) if want else None for one, want in zip(grads, wanted, strict=True))


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, out, dim, input_dtype):
    return op(grad, out, dim, grad.dtype).to(input_dtype)


for _op in aten._softmax.default, aten._log_softmax.default:
    EMULATED[_op] = functools.partial(_softmax, _op)
for _op in aten._softmax_backward_data.default, aten._log_softmax_backward_data.default:
    EMULATED[_op] = functools.partial(_softmax_backward, _op)


@emulates(aten.histc.default)
def histc(x, bins=100, min=0, max=0):
    require(x.dtype not in LOW_PRECISION, f'"histc" not implemented for {x.dtype}')
    if min == max:
        host_waits("histc without a range")
    return aten.histc(x.double(), bins, min, max).to(x.dtype)
