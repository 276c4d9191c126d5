"""Rules for operators: what CUDA refuses that the CPU accepts, and what causes a host sync."""

import torch

from tests.pretend.syncs import host_waits

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_COPIES = {"copy_", "_foreach_copy_"}
_ANY_DEVICES = _COPIES | {"is_same_size", "_has_compatible_shallow_copy_type"}
_TAKE_A_HOST_SCALAR = {"fill_", "fill", "masked_fill_", "masked_fill", "index_fill_", "where"}
_READ_VALUES = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "_linalg_check_errors"),
    # The size of the result depends on the values.
    *("nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "addbmm", "mv", "addmv", "dot"}
_FUSED_OPTIMIZERS = {"_fused_adamw_", "_fused_adam_", "_fused_sgd_"}


def check_devices(op, name, args, kwargs, on_gpu, on_host):
    """Refuse an operator whose tensors are on different devices, unless CUDA allows that."""
    devices = {tensor.gpu for tensor in on_gpu}
    if name in _ANY_DEVICES or (len(devices) == 1 and not on_host):
        return
    if name in _INDEXING and args[0].is_cuda:
        values = args[2:3]
        on_host = [tensor for tensor in values if tensor.is_cpu and tensor.ndim]
    elif name in _FUSED_OPTIMIZERS:
        on_host = [tensor for tensor in on_host if tensor is not kwargs.get("lr")]
    elif _takes_host_scalars(op, name):
        written = kwargs.get("out", args[0] if name.endswith("_") else None)
        on_host = [tensor for tensor in on_host if tensor.ndim or tensor is written]
    devices |= {tensor.device for tensor in on_host}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} has {found}")


def _takes_host_scalars(op, name):
    return torch.Tag.pointwise in op.tags or name in _TAKE_A_HOST_SCALAR or "_foreach" in name


def check_dtypes(name, args, kwargs):
    """Refuse dtypes and layouts for which CUDA has no kernel."""
    if name in _MATMULS and not (args[1].is_floating_point() or args[1].is_complex()):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {args[1].dtype}')
    if name in _FUSED_OPTIMIZERS:
        lists = [one for one in args[: 3 if name == "_fused_sgd_" else 5] if one]
        for tensors in zip(*lists, strict=True):
            if len({(one.dtype, one.shape, _strides(one)) for one in tensors}) > 1:
                raise RuntimeError(f"{name}: all lists must have the same dtype and layout")
        scalars = [*(args[5] if len(args) > 5 else []), *map(kwargs.get, _AMP_SCALARS)]
        if any(one is not None and one.dtype != torch.float32 for one in scalars):
            raise RuntimeError(f"{name}: steps, grad_scale and found_inf must be fp32")


_AMP_SCALARS = "grad_scale", "found_inf"


def _strides(tensor):
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def check_syncs(op, name, args, kwargs):
    """Report an operator that makes the host wait for the GPU."""
    if name in _READ_VALUES:
        host_waits(name)
    elif name in _COPIES:
        targets, sources = ([one] for one in args[:2]) if name == "copy_" else args[:2]
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        for target, source in zip(targets, sources, strict=True):
            _check_copy(target, source, non_blocking)
    elif name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype == torch.bool]
        host_value = len(args) > 2 and args[2].is_cpu
        if host_value and len(masks) == len(indices) == 1 and masks[0].is_cuda:
            return  # it becomes a masked_fill
        if masks:
            host_waits("indexing with a mask")
        elif host_value or any(index.is_cpu for index in indices):
            host_waits("indexing with a tensor of the host")
    elif op is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
        host_waits("repeat_interleave without output_size")


def _check_copy(target, source, non_blocking):
    if not target.numel():
        return
    if source.is_cpu and target.is_cuda and not non_blocking:
        host_waits("a blocking copy to the GPU")
    if source.is_cuda and target.is_cpu and not (non_blocking and target.is_pinned()):
        host_waits("a copy to the host")
