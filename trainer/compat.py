"""Holds the trainer's private torch calls and version checks, so that an upgrade touches one file.

The sections are versions and devices, distributed, autograd and fused operators, attention kernels,
and tracing.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from meshmoe.trainer.errors import UserError

_MIN_TORCH_VERSION = (2, 11)
_aten = torch.ops.aten

# Versions and devices.


def require_supported_torch() -> None:
    """Raise a `UserError` if the installed torch is too old."""
    if Version(torch.__version__).release < _MIN_TORCH_VERSION:
        oldest = ".".join(map(str, _MIN_TORCH_VERSION))
        raise UserError(f"meshmoe needs torch {oldest} or later, and found {torch.__version__}.")


def require_fsdp_for_bytes() -> None:
    """Raise a `UserError` if FSDP cannot shard a uint8 parameter. In torch 2.11 it cannot."""
    if Version(torch.__version__).release < (2, 13):
        raise UserError(
            f"lora.base_dtype=nf4 under FSDP needs torch 2.13, and found {torch.__version__}. "
            "Upgrade it, or use one rank."
        )


def has_native_bf16(device_type: str) -> bool:
    """Return whether the hardware computes in bf16. Emulation is many times slower than fp32."""
    if device_type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.get_device_module(device_type).is_bf16_supported(including_emulation=False)


def lacks_fp8(device: torch.device) -> str | None:
    """Return why this GPU has no FP8 matmul, or None if it has. A CPU interprets the kernels."""
    if device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9):
        return None
    return "needs a GPU with FP8: sm89 or later"


def use_expandable_segments() -> None:
    """Turn on the allocator's expandable segments, unless the user has configured the allocator.

    Routing changes the sizes of buffers in every step, which would fragment fixed segments.
    """
    if not (os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


# Distributed.

# Newer torch has renamed these two, and warns about the old names.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Set a group's timeout. A new group has torch's default, whatever the world's timeout is."""
    public = getattr(dist, "set_timeout", None)  # newer torch warns about the private one
    (public or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def collective_counts() -> dict[str, int]:
    """Return how many collectives this rank has started in each of its process groups.

    All members of a group use the same key for it, so their counts show which rank is behind.
    """
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    counts = {}
    for group in groups:
        name = f"{group.group_name} from {dist.get_global_rank(group, 0)}"
        counts[name] = group._get_sequence_number_for_group()
    return counts


def finish_fsdp_backward(root: Any) -> None:
    """Run FSDP's end-of-backward callback, to reduce gradients computed after the backward pass."""
    root._get_fsdp_state()._root_post_backward_final_callback()


class FsdpPasses:
    """Lets a forward and a backward pass take turns in the same FSDP units.

    FSDP keeps one record of the pass that is running, and this keeps the other pass's.
    """

    def __init__(self, units: Iterable[Any]) -> None:
        self._units = [(unit, unit._get_fsdp_state()) for unit in units]
        self._fields: list[tuple[Any, str]] = []
        for _, state in self._units:
            self._fields += (state, "_training_state"), (state, "_states_to_forward_prefetch")
            if state._fsdp_param_group is not None:
                self._fields.append((state._fsdp_param_group, "_training_state"))
            if state._is_root:
                self._fields.append((state._state_ctx, "iter_forward_root"))
        self._other = [getattr(*field) for field in self._fields]

    def switch(self) -> None:
        """Turn to the other pass, and gather the units that it is in, if they have been freed."""
        values, self._other = self._other, [getattr(*field) for field in self._fields]
        for (owner, name), value in zip(self._fields, values, strict=True):
            setattr(owner, name, value)
        for unit, state in self._units:
            group = state._fsdp_param_group
            in_use = group is not None and group._training_state.name in ("FORWARD", "PRE_BACKWARD")
            if in_use and not group.is_unsharded:
                unit.unshard()


# Autograd and fused operators.


def thread_settings(device: torch.device) -> Callable[[], contextlib.ExitStack]:
    """Return a context that gives another thread this one's device, stream and dispatch modes."""
    modes, module = _get_current_dispatch_mode_stack(), torch.get_device_module(device)
    stream, threads = module.current_stream(), torch.get_num_threads()

    def adopt() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if device.type != "cpu":
            module.set_device(device)
            stack.enter_context(module.stream(stream))
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)
            stack.callback(torch._C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
        return stack

    return adopt


def in_backward() -> bool:
    """Return whether a backward pass is running, in which case a forward is a recomputation."""
    return torch._C._current_graph_task_id() != -1


# The kernels behind torch.optim's fused optimizers. Its classes import the compiler, which is slow.
fused_adamw: Callable[..., None] = torch._fused_adamw_
fused_sgd: Callable[..., None] = torch._fused_sgd_


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, with a few kernel launches for all of them."""
    torch._foreach_copy_(targets, sources)


def foreach_norm(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's L2 norm in fp32, with a few kernel launches for all of them."""
    return list(torch._foreach_norm(tensors, dtype=torch.float32))


# Attention kernels. Tensors are [B, heads, S, D]. A forward returns the output and its log-sum-exp
# `lse`, which is [B, heads, S]. A backward takes both, and returns the gradients of q, k and v.


def cpu_flash(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Run torch's FlashAttention for the CPU."""
    return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal)


def cpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    """Run the backward pass of `cpu_flash`."""
    tensors = grad, q, k, v, out, lse
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal)


def _flash_window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def flash(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """Run FlashAttention on a GPU. The output is differentiable, and `lse` is not."""
    lengths = None, None, q.shape[2], k.shape[2]  # no cu_seqlens, and the two sequence lengths
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    results = _aten._flash_attention_forward(
        q, k, v, *lengths, 0.0, causal, False, **_flash_window(window)
    )
    return results[0].transpose(1, 2), results[1]


def flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    window: int | None = None,
) -> tuple[Tensor, ...]:
    """Run the backward pass of `flash`."""
    # Dropout's random state, which is never read without dropout.
    rng_state = (q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    lengths = None, None, q.shape[2], k.shape[2]
    tensors = (x.transpose(1, 2) for x in (grad, q, k, v, out))
    grads = _aten._flash_attention_backward(
        *tensors, lse, *lengths, 0.0, causal, *rng_state, **_flash_window(window)
    )
    return tuple(x.transpose(1, 2) for x in grads)


def varlen_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    window: int | None,
    causal: bool = True,
) -> Tensor:
    """Run FlashAttention within each packed sequence of `[T, heads, D]`, and return the output.

    The public variable-length attention of torch 2.11 does not support GQA.
    """
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    results = _aten._flash_attention_forward(
        q, k, v, *lengths, 0.0, causal, False, **_flash_window(window)
    )
    return results[0]


def _token_major(x: Tensor) -> Tensor:
    """Return `x` with the same shape, and contiguous in memory as `[B, S, heads, D]`."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Run cuDNN's fused attention."""
    results = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    return results[0], results[1].view(q.shape[:3])


def cudnn_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    """Run the backward pass of `cudnn_attention`."""
    # torch may look up a cached cuDNN graph by the strides of q, k and v alone, so the strides of
    # the other tensors must not vary between calls.
    tensors = _token_major(grad), q, k, v, _token_major(out), lse[..., None]
    unused = q.new_empty((), dtype=torch.int64)  # dropout's seed and offset
    lengths = None, None, q.shape[2], k.shape[2]
    return _aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, unused, unused, None, *lengths, 0.0, causal
    )


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Run torch's memory-efficient attention, and strip the padding from its `lse`."""
    results = _aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal)
    return results[0], results[1][:, :, : q.shape[2]]


def efficient_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    """Run the backward pass of `efficient_attention`."""
    lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf)  # restore padding
    unused = q.new_empty((), dtype=torch.int64)  # dropout's seed and offset
    needs_grad = [True, True, True, False]  # q, k, v, and a bias that we do not have
    return _aten._scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, None, _token_major(out), lse, unused, unused, 0.0, needs_grad, causal
    )[:3]


# Tracing.

DispatchMode = TorchDispatchMode


def profiling_all_threads() -> Any:
    """Return the profiler's `experimental_config` that records every thread, not just its own."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


def unbox_process_group(argument: Any) -> dist.ProcessGroup:
    """Return the process group behind the script object that a c10d operator receives."""
    return dist.ProcessGroup.unbox(argument)


@contextlib.contextmanager
def on_storage_resize(callback: Callable[[torch.UntypedStorage], None]) -> Iterator[None]:
    """Call `callback` after every `UntypedStorage.resize_` within this context.

    FSDP frees and reallocates an unsharded weight by resizing its storage. That is not an operator,
    so a dispatch mode does not see it.
    """
    storage_class: Any = torch.UntypedStorage
    resize = storage_class.resize_

    def resize_and_notify(storage: torch.UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        callback(storage)
        return result

    storage_class.resize_ = resize_and_notify
    try:
        yield
    finally:
        del storage_class.resize_  # which uncovers the base class's method again


@contextlib.contextmanager
def fake_world(rank: int, world_size: int) -> Iterator[None]:
    """Initialise a fake default process group: no other rank exists, and collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    excepthook = sys.excepthook  # torch installs one that prefixes tracebacks with the rank
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    sys.excepthook = excepthook
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Make new tensors fake within this context: they have shapes, but no memory or values."""
    from torch._subclasses import fake_tensor

    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
            yield
    except (
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
    ) as error:
        raise UserError(
            f"A rehearsal's tensors have no values, and the model reads some, in {error.func}. "
            "Use +measure=1 on a smaller model."
        ) from None
