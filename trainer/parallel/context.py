"""Context parallelism: which positions a rank holds, and attention over all of them."""

import math
from functools import partial

import torch
from torch import Tensor

from models.attention import AttentionCore, causal_attention
from models.documents import Documents
from trainer import compat
from trainer.parallel import collectives
from trainer.parallel.mesh import Axis, Meshes
from trainer.parallel.ring import ring_attention, ring_positions


def own_positions(length: int, meshes: Meshes) -> Tensor:
    """Ulysses cuts what the ring leaves a rank."""
    ring, ulysses = meshes["ring"], meshes["ulysses"]
    positions = ring_positions(length, ring.rank, ring.size, meshes.device)
    return positions.view(ulysses.size, -1)[ulysses.rank]


def attention_core(meshes: Meshes) -> AttentionCore:
    ring, ulysses = meshes["ring"], meshes["ulysses"]
    core = partial(ring_attention, ring) if ring.size > 1 else local_attention
    return partial(_ulysses, ulysses, core) if ulysses.size > 1 else core


def local_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, documents: Documents | None
) -> Tensor:
    """All of a micro-batch's documents go through one kernel, where the device has one."""
    if documents is None or q.is_cpu or not compat.has_flash(q):
        return causal_attention(q, k, v, window, documents)
    return varlen_attention(q, k, v, window, documents)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, documents: Documents
) -> Tensor:
    rows, longest = len(q), documents.longest
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    window = None if window is None or window >= longest else window
    out = compat.varlen_flash(q, k, v, documents.offsets, longest, window)
    return out.unflatten(0, (rows, -1)).transpose(1, 2)


def _ulysses(
    axis: Axis,
    core: AttentionCore,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    documents: Documents | None,
) -> Tensor:
    """Trades some positions of all heads for all positions of some heads, and back."""
    ranks = axis.size
    if (copies := ranks // math.gcd(ranks, k.shape[1])) > 1:  # a rank's queries need their keys
        k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
    # Each is [ranks, B, S, heads, D], where heads are a rank's. They travel together.
    parts = [x.unflatten(1, (ranks, -1)).permute(1, 0, 3, 2, 4) for x in (q, k, v)]
    joint = collectives.swap(torch.cat(parts, 3), axis).transpose(0, 1).flatten(1, 2)
    q, k, v = joint.transpose(1, 2).split([part.shape[3] for part in parts], 1)
    out = core(q, k, v, window, documents)
    out = collectives.swap(out.unflatten(2, (ranks, -1)).permute(2, 0, 3, 1, 4), axis)
    return out.permute(1, 2, 0, 3, 4).flatten(2, 3).transpose(1, 2)
