"""The attention core of a layout: local attention, inside ring attention, inside Ulysses.

Every other module works on this rank's positions alone. Ulysses (Jacobs et al., 2023) trades them
for all positions of some heads with an all_to_all, and back. Ring attention (`ring.py`) keeps the
queries in place, and passes the keys and values round.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from meshmoe.models.attention.kernels import FLASH, choose_kernel, pad_heads, unpad_heads
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.attention.sdpa import AttentionCore, causal_attention
from meshmoe.trainer import compat
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.context.ring import (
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


def local_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    documents: Documents | None,
    kernel: str = "auto",
) -> Tensor:
    """Run `causal_attention`, or one FlashAttention call for a window or packed documents."""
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
) -> Tensor:
    """Run `core` on all positions of this rank's heads, between two all_to_alls."""
    ranks, unpadded = axis.size, v
    # Pad first: the backward pass then keeps only the all-to-all's output.
    kernel = choose(kernel, q, v, masked=window is not None or documents is not None)
    q, k, v = pad_heads(kernel, q, k, v)
    if (copies := ranks // math.gcd(ranks, k.shape[1])) > 1:  # each rank needs a KV head
        k, v = (x.transpose(1, 2).repeat_interleave(copies, 2).transpose(1, 2) for x in (k, v))
    # q, k and v share one all_to_all. Each becomes [ranks, B, S, a rank's heads x D].
    parts = [x.unflatten(1, (ranks, -1)).permute(1, 0, 3, 2, 4).flatten(3) for x in (q, k, v)]
    qkv = collectives.all_to_all(torch.cat(parts, 3), axis).transpose(0, 1).flatten(1, 2)
    received = zip(qkv.split([part.shape[3] for part in parts], 2), (q, k, v), strict=True)
    q, k, v = (x.unflatten(2, (-1, sent.shape[3])).transpose(1, 2) for x, sent in received)
    out = core(q, k, v, window, documents, kernel)
    out = collectives.all_to_all(out.unflatten(2, (ranks, -1)).permute(2, 0, 3, 1, 4), axis)
    return unpad_heads(out.permute(1, 2, 0, 3, 4).flatten(2, 3).transpose(1, 2), unpadded)
