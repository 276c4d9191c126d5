"""A tensor subclass that claims to be on a GPU, and computes on a CPU alias of its memory.

Every factory and every copy to a device ends in `empty`, which creates these tensors. From then on
torch dispatches their operators to `run`.
"""

import functools

import torch
from torch.utils._mode_utils import no_dispatch

from tests.pretend import kernels, nccl, rules
from tests.pretend.machine import machine, shim
from tests.pretend.memory import allocator
from tests.pretend.syncs import host_waits

aten = torch.ops.aten
BACKING = torch.device(machine().backing)
observers = []  # each is told of every operator on a GPU: (op, args, kwargs, result), all plain
_library = torch.library.Library("aten", "IMPL")
_DEVICE = torch.ops.prim.device.default
_UNINITIALISED = {"empty_like", "new_empty", "new_empty_strided"}


class GpuTensor(torch.Tensor):
    host: torch.Tensor  # the same memory, as a plain tensor
    gpu: torch.device

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is _DEVICE:
            return getattr(args[0], "gpu", BACKING)
        if any(kind is not GpuTensor for kind in types):  # DTensor goes first
            return NotImplemented
        return run(op, args, kwargs or {})

    def tolist(self):
        host_waits("tolist")
        host = self.host
        return (torch.zeros_like(host, device="cpu") if host.is_meta else host).tolist()

    def record_stream(self, stream):
        """Nothing runs after its call has returned."""

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | vars(copy))
        return copy

    def __reduce_ex__(self, protocol):
        return torch.Tensor.to, (self.detach().cpu(), self.gpu)

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self):
        return f"{self.host!r} on {self.gpu}"


def indexed(device):
    """Return the device with an index. A bare "cuda" is the thread's current device."""
    index = shim().current_device() if device.index is None else device.index
    if index >= machine().gpus:
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    return torch.device("cuda", index)


def wrap(host, gpu):
    tensor = torch.Tensor._make_subclass(GpuTensor, host, False, dispatch_device=True)
    tensor.host, tensor.gpu = host, gpu
    allocator.note(host.untyped_storage())
    return tensor


def _map(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map(function, one) for one in value])
    return value


def run(op, args, kwargs):
    """Check an operator against CUDA's rules, run it on the CPU aliases, and wrap the results."""
    name, on_gpu, on_host = op.overloadpacket.__name__, [], []

    def unwrap(tensor):
        if isinstance(tensor, GpuTensor):
            on_gpu.append(tensor)
            return tensor.host
        on_host.append(tensor)
        return tensor

    plain_args = _map(unwrap, args)
    plain_kwargs = {key: _map(unwrap, value) for key, value in kwargs.items()}
    gpu, target = on_gpu[0].gpu, kwargs.get("device")
    if name == "is_pinned":
        return False
    if op.namespace == "c10d":
        nccl.check(name, args, on_gpu, on_host)
    else:
        rules.check_devices(op, name, args, kwargs, on_gpu, on_host)
        rules.check_dtypes(name, args, kwargs)
        rules.check_syncs(op, name, args, kwargs)
    if target is not None and target.type == "cuda":
        gpu, plain_kwargs["device"] = indexed(target), BACKING
    elif target is not None:
        gpu = None
        if name == "_to_copy" and target.type == "cpu" and not kwargs.get("non_blocking"):
            host_waits("a copy to the host")
        if name == "_to_copy" and target.type == "cpu" and plain_args[0].is_meta:
            return torch.zeros_like(plain_args[0], device=target)  # as `tolist` reads it

    with nccl.from_a_gpu:
        result = kernels.EMULATED.get(op, op)(*plain_args, **plain_kwargs)
    if name in _UNINITIALISED and gpu:
        kernels.poison(result)
    for observer in observers:
        observer(op, plain_args, plain_kwargs, result)
    if op._schema.is_mutable:
        for tensor in on_gpu:
            _follow_host(tensor)
    given = {id(one.host): one for one in on_gpu} | {id(one): one for one in on_host}

    def rewrap(tensor):
        if id(tensor) in given:
            return given[id(tensor)]
        return wrap(tensor, gpu) if gpu else tensor

    return _map(rewrap, result)


def _geometry(tensor):
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _follow_host(tensor):
    """Adopt the alias's shape and strides, after resize_, squeeze_ or a resizing `out=`."""
    if _geometry(tensor) != (geometry := _geometry(tensor.host)):
        gpu = vars(tensor).pop("gpu")
        with no_dispatch():
            tensor.set_(*geometry)
        tensor.gpu = gpu


def _empty(op, *args, device, **kwargs):
    return wrap(kernels.poison(op(*args, device=BACKING, **kwargs)), indexed(device))


def _through_the_host(factory):
    """torch.tensor copies its data with the dispatch of subclasses turned off."""

    @functools.wraps(factory)
    def make(data, *args, device=None, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return factory(data, *args, device=device, **kwargs)
        requires_grad = kwargs.pop("requires_grad", False)
        tensor = factory(data, *args, **kwargs).to(device)
        return tensor.requires_grad_() if requires_grad else tensor

    return make


def _new_tensor(like, data, dtype=None, device=None, **kwargs):
    return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device, **kwargs)


def _index_with_lists(method):
    """A list of indices becomes a tensor in the same way."""

    def as_tensor(index):
        return torch.tensor(index, dtype=None if index else torch.int64)

    def index(tensor, key, *value):
        parts = key if type(key) is tuple else (key,)
        if any(type(part) is list for part in parts):
            key = tuple(as_tensor(part) if type(part) is list else part for part in parts)
        return method(tensor, key, *value)

    return index


def _set_data(tensor, value):
    """`module.to(device)` moves a parameter by assigning to its data."""
    if isinstance(tensor, GpuTensor) != isinstance(value, GpuTensor):
        moved = value.detach().requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            moved = torch.nn.Parameter(moved, tensor.requires_grad)
        kept = {k: v for k, v in vars(tensor).items() if k not in ("host", "gpu", "_is_param")}
        vars(moved).update(kept)
        torch.utils.swap_tensors(tensor, moved)
        return
    torch._C.TensorBase.data.__set__(tensor, value)
    if isinstance(value, GpuTensor):
        tensor.host, tensor.gpu = value.host.detach(), value.gpu


class _FusedRMSNorm(torch.autograd.Function):
    """A CPU build decomposes the operator before it is dispatched."""

    @staticmethod
    def forward(ctx, x, shape, weight, eps):
        x, ctx.shape = x.contiguous(), shape
        out, rstd = run(aten._fused_rms_norm.default, (x, shape, weight, eps), {})
        ctx.save_for_backward(x, rstd, weight)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, rstd, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        grads = aten._fused_rms_norm_backward(grad.contiguous(), x, ctx.shape, rstd, weight, wanted)
        return grads[0], None, grads[1], None


def _rms_norm(composite, x, shape, weight=None, eps=None):
    if isinstance(x, GpuTensor) and (weight is None or weight.dtype == x.dtype):
        return _FusedRMSNorm.apply(x, list(shape), weight, eps)
    return composite(x, shape, weight, eps)


def install():
    for op in aten.empty.memory_format, aten.empty_strided.default:
        _library.impl(op, functools.partial(_empty, op), "CUDA")
    torch.tensor, torch.as_tensor = map(_through_the_host, (torch.tensor, torch.as_tensor))
    torch.rms_norm = functools.partial(_rms_norm, torch.rms_norm)
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
    GpuTensor.new_tensor = _new_tensor
    GpuTensor.__getitem__ = _index_with_lists(torch.Tensor.__getitem__)
    GpuTensor.__setitem__ = _index_with_lists(torch.Tensor.__setitem__)
    # torch takes its multi-tensor paths only for the types on this list.
    torch.utils._foreach_utils._foreach_supported_types.append(GpuTensor)
