"""The attention core of a layout: local attention, inside ring attention, inside Ulysses.

Every other module works on this rank's positions alone. Ulysses (Jacobs et al., 2023) trades them
for all positions of some heads with an all_to_all, and back. Ring attention (`ring.py`) keeps the
queries in place, and passes the keys and values round.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from meshmoe.models.attention.kernels import FLASH, choose_kernel, pad_heads, unpad_heads
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.attention.sdpa import AttentionCore, causal_attention
from meshmoe.models.runtime import UlyssesGroup
from meshmoe.models.vision.attention import attend_within_images
from meshmoe.models.vision.images import ImageBatch
from meshmoe.trainer import compat
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.context.ring import (
    SINGLE_RANK,
    choose_ring_kernel,
    ring_attention,
    zigzag_positions,
)
from meshmoe.trainer.parallel.mesh import Axis, Meshes


def local_positions(length: int, meshes: Meshes) -> Tensor:
    """Return this rank's positions in a sequence: its Ulysses chunk of its ring chunks."""
    ring, ulysses = meshes["ring"], meshes["ulysses"]
    positions = zigzag_positions(length, ring.rank, ring.size, meshes.device)
    return positions.view(ulysses.size, -1)[ulysses.rank]


def attention_core(meshes: Meshes) -> AttentionCore:
    """Return the function that attends over the full sequence from this rank's q, k and v."""
    ring, ulysses = meshes["ring"], meshes["ulysses"]
    core = partial(ring_attention, ring) if ring.size > 1 else local_attention
    choose = choose_ring_kernel if ring.size > 1 else choose_kernel
    return partial(_ulysses, ulysses, core, choose) if ulysses.size > 1 else core


def ulysses_group(axis: Axis) -> UlyssesGroup | None:
    """Describe the Ulysses axis to the token mixers that run its all_to_alls themselves."""
    if axis.size == 1:
        return None
    to_heads, to_positions = partial(_positions_to_heads, axis), partial(_heads_to_positions, axis)
    return UlyssesGroup(axis.rank, axis.size, to_heads, to_positions)


def _positions_to_heads(axis: Axis, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Map each [B, local positions, heads x D] to [B, S, local heads x D], in one all_to_all."""
    parts = [x.unflatten(2, (axis.size, -1)).permute(2, 0, 1, 3) for x in tensors]
    received = collectives.all_to_all(torch.cat(parts, 3), axis).transpose(0, 1).flatten(1, 2)
    return list(received.split([part.shape[3] for part in parts], 2))


def _heads_to_positions(axis: Axis, x: Tensor) -> Tensor:
    received = collectives.all_to_all(x.unflatten(1, (axis.size, -1)).transpose(0, 1), axis)
    return received.permute(1, 2, 0, 3).flatten(2)


def local_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    documents: Documents | None,
    kernel: str = "auto",
    sinks: Tensor | None = None,
) -> Tensor:
    """Run `causal_attention`, or one FlashAttention call for a window or packed documents."""
    if sinks is not None:  # they are merged in by the log-sum-exp, which only the ring's code has
        return ring_attention(SINGLE_RANK, q, k, v, window, documents, kernel, sinks)
    masked = window is not None or documents is not None
    kernel = choose_kernel(kernel, q, v, masked=masked)
    if kernel not in FLASH or not masked:
        return causal_attention(q, k, v, window, documents, kernel)
    padded = pad_heads(kernel, q, k, v)
    if documents is None:
        return unpad_heads(compat.flash(*padded, True, window)[0], v)
    return unpad_heads(varlen_attention(*padded, window, documents), v)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, documents: Documents
) -> Tensor:
    """Attend within each packed document, with FlashAttention's variable-length kernel."""
    rows, longest = len(q), documents.longest
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    window = None if window is None or window >= longest else window
    out = compat.varlen_flash(q, k, v, documents.offsets, longest, window)
    return out.unflatten(0, (rows, -1)).transpose(1, 2)


def image_attention(q: Tensor, k: Tensor, v: Tensor, batch: ImageBatch, kernel: str) -> Tensor:
    """Run `attend_within_images`, or one FlashAttention call for all of a micro-batch's images."""
    qkv = [x.transpose(0, 1)[None] for x in (q, k, v)]
    if (kernel := choose_kernel(kernel, qkv[0], qkv[2], masked=True)) not in FLASH:
        return attend_within_images(q, k, v, batch, kernel)
    q, k, padded = (x.squeeze(0).transpose(0, 1) for x in pad_heads(kernel, *qkv))
    out = compat.varlen_flash(q, k, padded, batch.offsets, max(batch.lengths), None, causal=False)
    return out[..., : v.shape[2]] if out.shape != v.shape else out


def _ulysses(
    axis: Axis,
    core: AttentionCore,
    choose: Callable[..., str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    documents: Documents | None,
    kernel: str = "auto",
    sinks: Tensor | None = None,
) -> Tensor:
    """Run `core` on all positions of this rank's heads, between two all_to_alls."""
    ranks, unpadded = axis.size, v
    # Pad first: the backward pass then keeps only the all-to-all's output.
    kernel = choose(kernel, q, v, masked=window is not None or documents is not None)
    q, k, v = pad_heads(kernel, q, k, v)
    if (copies := ranks // math.gcd(ranks, k.shape[1])) > 1:  # each rank needs a KV head
        k, v = (x.transpose(1, 2).repeat_interleave(copies, 2).transpose(1, 2) for x in (k, v))
    qkv = _positions_to_heads(axis, [x.transpose(1, 2).flatten(2) for x in (q, k, v)])
    received = zip(qkv, (q, k, v), strict=True)
    q, k, v = (x.unflatten(2, (-1, sent.shape[3])).transpose(1, 2) for x, sent in received)
    local_sinks = None if sinks is None else sinks.chunk(ranks)[axis.rank]
    out = core(q, k, v, window, documents, kernel, local_sinks)
    out = collectives.all_to_all(out.unflatten(2, (ranks, -1)).permute(2, 0, 3, 1, 4), axis)
    return unpad_heads(out.permute(1, 2, 0, 3, 4).flatten(2, 3).transpose(1, 2), unpadded)
