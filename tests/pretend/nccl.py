"""Emulates NCCL's process groups: gloo moves the data, and NCCL's rules are enforced."""

import datetime
import functools
import threading

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.pretend.syncs import host_waits

_library = torch.library.Library("c10d", "IMPL")
_NO_NCCL_TYPE = torch.int16, torch.uint16, torch.uint32, torch.uint64


class _FromAGpu(threading.local):
    """While it is entered, plain tensors stand for those of a GPU."""

    depth = 0

    def __enter__(self):
        self.depth += 1

    def __exit__(self, *_):
        self.depth -= 1


from_a_gpu = _FromAGpu()


def _backend(args):
    boxed = next(one for one in args if isinstance(one, torch.ScriptObject))
    return c10d._world.pg_map.get(dist.ProcessGroup.unbox(boxed), ["fake"])[0]


def check(name, args, on_gpu, on_host):
    """Refuse a collective on GPU tensors that NCCL would refuse."""
    backend = _backend(args)
    if name == "barrier":
        return
    if backend == "gloo":
        raise RuntimeError(f"Expected tensors of the host on a gloo group, but {name} has cuda")
    if on_host or len({tensor.gpu for tensor in on_gpu}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if not all(tensor.is_contiguous() for tensor in on_gpu):
        raise ValueError(f"Tensors must be contiguous, in NCCL's {name}")
    if any(tensor.dtype in _NO_NCCL_TYPE for tensor in on_gpu):
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")


def _refuse_host_tensors(op, keys, *args, **kwargs):
    name = op.overloadpacket.__name__
    if _backend(args) == "nccl":
        if name == "barrier":
            host_waits("an NCCL barrier")
        elif not from_a_gpu.depth:
            raise RuntimeError(f"No backend type associated with device type cpu, in NCCL's {name}")
    return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


def _new_group(create, size, rank, ranks, backend, store, *args, **kwargs):
    if "nccl" not in backend:
        return create(size, rank, ranks, backend, store, *args, **kwargs)
    kwargs |= {"device_id": None, "backend_options": None}
    group, store = create(size, rank, ranks, dist.Backend("gloo"), store, *args, **kwargs)
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = backend, store
    return group, store


def _object_device(original, group=None):
    return "cuda" if dist.get_backend(group) == "nccl" else original(group)


def install():
    c10d._new_process_group_helper = functools.partial(_new_group, c10d._new_process_group_helper)
    c10d._get_object_coll_device = functools.partial(_object_device, c10d._get_object_coll_device)
    dist.is_nccl_available = lambda: True
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "." not in name:
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            if "ProcessGroup" in str(op._schema):
                kernel = functools.partial(_refuse_host_tensors, op)
                _library.impl(op, kernel, "BackendSelect", with_keyset=True)
