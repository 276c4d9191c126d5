"""Chooses the CUDA kernel for an attention call, and pads the heads to a size that it takes.

| kernel        | precision  | GQA           | V narrower than Q and K | windows, documents |
|---------------|------------|---------------|-------------------------|--------------------|
| cudnn         | bf16, fp16 | native        | native                  | no                 |
| flash, flash3 | bf16, fp16 | native        | padded                  | native             |
| efficient     | any        | K, V repeated | native                  | in chunks          |

`torch` leaves the choice to `scaled_dot_product_attention`. It is all that a CPU has.
"""

import functools
import importlib.util

import torch
from torch import Tensor
from torch.nn import attention as sdpa
from torch.nn import functional as F

from meshmoe.models.config import ModelConfig

FLASH = ("flash", "flash3")

_ALIGNMENT = 8  # of a head's size
_LAST_FAULTY_CUDNN = 91500  # 9.15.0 mishandles lengths that 128 does not divide
_MLA_SIZES = (192, 128)


def _padded_sizes(kernel: str, qk_size: int, v_size: int) -> tuple[int, int]:
    if kernel != "torch":
        qk_size, v_size = qk_size + -qk_size % _ALIGNMENT, v_size + -v_size % _ALIGNMENT
    if kernel in ("cudnn", "efficient"):
        return qk_size, v_size
    return max(qk_size, v_size), max(qk_size, v_size)


def _torch_accepts(
    kernel: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, int]
) -> bool:
    cuda = torch.backends.cuda
    accepts = {
        "cudnn": cuda.can_use_cudnn_attention,
        "flash": cuda.can_use_flash_attention,
        "efficient": cuda.can_use_efficient_attention,
    }[kernel]
    qk, v = (
        torch.empty(1, 1, 128, size, device=device, dtype=dtype, requires_grad=True)
        for size in _padded_sizes(kernel, *sizes)
    )
    with torch.enable_grad():  # some head sizes have a forward kernel only
        return accepts(cuda.SDPAParams(qk, qk, v, None, 0.0, True, False))


@functools.cache
def usable_kernels(
    device: torch.device, dtype: torch.dtype, qk_size: int, v_size: int
) -> tuple[str, ...]:
    """List the kernels that train these head sizes on this device, in torch's order of speed."""
    if device.type != "cuda":
        return ()
    sizes, major = (qk_size, v_size), torch.cuda.get_device_capability(device)[0]
    order = ["cudnn", "flash", "efficient"] if major in (9, 10) else ["flash", "efficient", "cudnn"]
    usable = [kernel for kernel in order if _torch_accepts(kernel, device, dtype, sizes)]
    # torch's test knows cuDNN's forward pass. Its backward pass takes fewer sizes.
    has_backward = max(sizes) <= 128 or major == 9 or (major == 10 and sizes == _MLA_SIZES)
    if "cudnn" in usable and not (has_backward and cudnn_version() > _LAST_FAULTY_CUDNN):
        usable.remove("cudnn")
    if "flash" in usable and major == 9 and _has_flash3():
        usable.append("flash3")  # last, so that it runs only where it is named
    return tuple(usable)


def cudnn_version() -> int:
    """Return cuDNN's version, or 0 if it is unusable, as with an old one on LD_LIBRARY_PATH."""
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:
        return 0


def _has_flash3() -> bool:
    offered = "FA3" in sdpa.list_flash_attention_impls()
    return offered and importlib.util.find_spec("flash_attn_interface") is not None


def attention_candidates(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, length: int, documents: bool
) -> list[str]:
    """List the values of `kernels.attention` that can run at least one layer of this model."""
    kernels = ["torch"]
    for layer in config.attention_layers:
        size = config.attention_shape(layer).head_size
        usable = usable_kernels(device, dtype, size, config.latent.value_dim or size)
        masked = documents or (config.window(layer) or length) < length
        kernels += [kernel for kernel in usable if not (kernel == "cudnn" and masked)]
    return list(dict.fromkeys(kernels))


@torch.compiler.assume_constant_result
def _choose(
    requested: str,
    device: torch.device,
    dtype: torch.dtype,
    qk_size: int,
    v_size: int,
    masked: bool,
) -> str:
    usable = usable_kernels(device, dtype, qk_size, v_size)
    capable = [kernel for kernel in usable if not (kernel == "cudnn" and masked)]
    kernel = requested if requested in capable else next(iter(capable), "torch")
    # FlashAttention-3 replaces the kernels behind torch's flash operators, for the whole process.
    if kernel == "flash3" and sdpa.current_flash_attention_impl() != "FA3":
        sdpa.activate_flash_attention_impl("FA3")
    elif kernel == "flash" and sdpa.current_flash_attention_impl() == "FA3":
        sdpa.restore_flash_attention_impl()
    return kernel


def choose_kernel(requested: str, q: Tensor, v: Tensor, *, masked: bool) -> str:
    """Return `requested` if it can run this call, or else the fastest kernel that can.

    A call is `masked` if it has a window or documents. torch gives cuDNN no window, and cuDNN
    would build a plan for every new document length.
    """
    if not q.is_cuda:
        return "torch"
    single = q.shape[2] == 1  # cuDNN refuses a single key
    return _choose(requested, q.device, q.dtype, q.shape[3], v.shape[3], masked or single)


def pad_heads(kernel: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pad each head with zeros to a size that `kernel` takes. What fits already is not copied."""
    qk_size, v_size = _padded_sizes(kernel, q.shape[3], v.shape[3])
    if qk_size > q.shape[3]:  # a kernel scales the scores by the padded size
        q, k = _pad(q * (qk_size / q.shape[3]) ** 0.5, qk_size), _pad(k, qk_size)
    return q, k, _pad(v, v_size) if v_size > v.shape[3] else v


def _pad(x: Tensor, size: int) -> Tensor:
    """Keep the [B, S, heads, D] order in memory, which the output then takes too."""
    return F.pad(x.transpose(1, 2), (0, size - x.shape[3])).transpose(1, 2)


def unpad_heads(out: Tensor, v: Tensor) -> Tensor:
    """Drop the columns of the output that come from padding `v`."""
    return out[..., : v.shape[3]] if out.shape[3] > v.shape[3] else out


def repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Give each query head a key and a value head of its own, for a kernel without GQA."""
    if (copies := q.shape[1] // k.shape[1]) == 1:
        return k, v
    return k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
