"""Every private torch call and version check."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from meshmoe.trainer.errors import UserError

_OLDEST_TORCH = (2, 11)
_aten = torch.ops.aten

# torch has renamed these two, and warns about the old names.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# The kernels of torch.optim's fused optimizers. Its classes import the compiler, which is slow.
fused_adamw: Callable[..., None] = torch._fused_adamw_
fused_sgd: Callable[..., None] = torch._fused_sgd_

DispatchMode = TorchDispatchMode


def require_supported_torch() -> None:
    if Version(torch.__version__).release < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise UserError(f"meshmoe needs torch {oldest} or later, and found {torch.__version__}.")


def has_native_bf16(device_type: str) -> bool:
    """Emulated bf16 is many times slower than fp32."""
    if device_type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.get_device_module(device_type).is_bf16_supported(including_emulation=False)


def use_expandable_segments() -> None:
    """Routing gives buffers new sizes in every step, which would fragment fixed segments.

    A user's own allocator settings stand.
    """
    if not (os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """A mesh's groups wait 30 minutes, whatever the world's timeout."""
    public = getattr(dist, "set_timeout", None)  # newer torch warns about the private one
    (public or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def collectives_begun() -> dict[str, int]:
    """By group, under a name that all of the group's members give it."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    counts = {}
    for group in groups:
        name = f"{group.group_name} from {dist.get_global_rank(group, 0)}"
        counts[name] = group._get_sequence_number_for_group()
    return counts


def in_backward() -> bool:
    """Whether a forward that runs now is a recomputed one."""
    return torch._C._current_graph_task_id() != -1


def finish_fsdp_backward(root: Any) -> None:
    """What FSDP does at the end of a backward pass, for gradients that have come after that."""
    root._get_fsdp_state()._root_post_backward_final_callback()


# Attention kernels that give their log-sum-exp [B, heads, S]. Tensors are [B, heads, S, D].


def cpu_flash(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal)


def cpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    tensors = grad, q, k, v, out, lse
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal)


def _flash_window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def flash(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """FlashAttention. The output has a gradient, and the log-sum-exp has none."""
    lengths = None, None, q.shape[2], k.shape[2]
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
    random_state = (q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))  # never read
    lengths = None, None, q.shape[2], k.shape[2]
    tensors = (x.transpose(1, 2) for x in (grad, q, k, v, out))
    grads = _aten._flash_attention_backward(
        *tensors, lse, *lengths, 0.0, causal, *random_state, **_flash_window(window)
    )
    return tuple(x.transpose(1, 2) for x in grads)


def varlen_flash(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, window: int | None
) -> Tensor:
    """Causal, on a GPU, over [tokens, heads, D]. torch 2.11's public form takes no groups."""
    lengths, band = (offsets, offsets, longest, longest), _flash_window(window)
    return _aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False, **band)[0]


def _token_major(x: Tensor) -> Tensor:
    """Dense in memory as [B, S, heads, D]."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    results = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    return results[0], results[1].view(q.shape[:3])


def cudnn_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    # torch may find a cached plan by the strides of q, k and v alone, so the others' must not vary.
    tensors = _token_major(grad), q, k, v, _token_major(out), lse[..., None]
    unread = q.new_empty((), dtype=torch.int64)  # dropout's seed and offset
    lengths = None, None, q.shape[2], k.shape[2]
    return _aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, unread, unread, None, *lengths, 0.0, causal
    )


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    results = _aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal)
    return results[0], results[1][:, :, : q.shape[2]]


def efficient_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf)  # as it was given
    unread = q.new_empty((), dtype=torch.int64)
    wanted = [True, True, True, False]  # there is no bias
    return _aten._scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, None, _token_major(out), lse, unread, unread, 0.0, wanted, causal
    )[:3]


def group_of(argument: Any) -> dist.ProcessGroup:
    """As a collective's operator is given it."""
    return dist.ProcessGroup.unbox(argument)


@contextlib.contextmanager
def told_of_resizes(tell: Callable[[torch.UntypedStorage], None]) -> Iterator[None]:
    """FSDP frees and fills a gathered weight by resizing its storage, which is no operator."""
    kind: Any = torch.UntypedStorage
    resize = kind.resize_

    def resize_and_tell(storage: torch.UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        tell(storage)
        return result

    kind.resize_ = resize_and_tell
    try:
        yield
    finally:
        del kind.resize_


@contextlib.contextmanager
def fake_world(rank: int, world_size: int) -> Iterator[None]:
    """A process group with no other ranks behind it, whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook  # torch's puts the rank before each line of a traceback
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    sys.excepthook = hook
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Those that are made inside it have shapes, and no memory."""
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


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors))
