"""Cases for core attention: GQA or MLA, with sliding windows, document masks and ring attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.attention.kernels import choose_kernel, pad_heads
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.vision.images import ImageBatch
from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors
from meshmoe.trainer.parallel.context.attention import image_attention, local_attention
from meshmoe.trainer.parallel.context.blocks import Mask, block_attention, block_attention_backward
from meshmoe.trainer.parallel.context.ring import SINGLE_RANK, choose_ring_kernel, ring_attention


@dataclass(frozen=True)
class AttentionCase(Case):
    """Causal attention on q, k and v of shape [B, S, heads, D]."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int | None = None
    documents: bool = False
    sinks: bool = False
    ring: bool = False  # through ring attention's tiles and its merge, in a ring of one rank
    may_fall_back: bool = False  # to another kernel, as some of a model's layers do
    causal: ClassVar[bool] = True

    @property
    def reduction_length(self) -> int:
        return max(self.head_size, self.length * self.heads // self.kv_heads)

    def inputs(self, random: RandomTensors) -> Tensors:
        rows = self.batch, self.length
        x = {
            "q": random.leaf(*rows, self.heads, self.head_size),
            "k": random.leaf(*rows, self.kv_heads, self.head_size),
            "v": random.leaf(*rows, self.kv_heads, self.value_size),
        }
        return x | {"sinks": random.leaf(self.heads, mean=2.0)} if self.sinks else x

    def starts(self) -> Tensor:
        """Return a CPU mask [B, S] of the documents' first tokens. One document has length 1."""
        starts = torch.zeros(self.batch, self.length, dtype=torch.bool)
        if self.documents:
            for row in range(self.batch):
                edge = self.length // (row + 3)
                starts[row, edge : edge + 2] = starts[row, self.length * 6 // 7] = True
        return starts

    def masks(self, device: torch.device) -> tuple[int | None, Documents | None]:
        """Return the sliding window and the document bounds, as core attention takes them."""
        if not self.documents:
            return self.window, None
        documents = Documents(self.starts())
        documents.offsets = documents.offsets.to(device)
        return self.window, documents

    def obstacle(self, kernel: str, x: Tensors) -> str | None:
        choose = choose_ring_kernel if self.ring or self.sinks else choose_kernel
        masked = self.window is not None or self.documents
        q, v = x["q"].transpose(1, 2), x["v"].transpose(1, 2)
        taken = choose(kernel, q, v, masked=masked)
        # On a GPU, `torch` stands for one of the others, unless none of them can run.
        return None if taken == kernel or self.may_fall_back else f"here it is {taken}"

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        core = partial(ring_attention, SINGLE_RANK) if self.ring else local_attention
        masks = self.masks(device)

        def call(x: Tensors) -> Tensors:
            q, k, v = (x[name].transpose(1, 2) for name in "qkv")
            return {"out": core(q, k, v, *masks, kernel, x.get("sinks")).transpose(1, 2)}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        q, k, v = (x[name].transpose(1, 2) for name in "qkv")
        k, v = (rounded(t.repeat_interleave(self.heads // self.kv_heads, 1)) for t in (k, v))
        positions = torch.arange(self.length, device=q.device)
        distance, document = positions[:, None] - positions, self.starts().cumsum(1).to(q.device)
        visible = ((distance >= 0) | (not self.causal)) & (distance < (self.window or self.length))
        visible = visible & (document[:, :, None] == document[:, None])
        scores = rounded(q @ k.mT * self.head_size**-0.5).masked_fill(~visible[:, None], -torch.inf)
        if self.sinks:
            column = x["sinks"][:, None, None].expand(self.batch, -1, self.length, 1)
            scores = torch.cat([scores, rounded(column)], 3)
        probabilities = rounded(scores.softmax(-1))[..., : self.length]
        return {"out": rounded(probabilities @ v).transpose(1, 2)}

    def halved(self) -> Self | None:
        if self.batch > 1:
            return replace(self, batch=self.batch // 2)
        if self.kv_heads > 1:
            kv_heads = self.kv_heads // 2
            return replace(self, heads=self.heads // self.kv_heads * kv_heads, kv_heads=kv_heads)
        return replace(self, length=self.length // 4 * 2) if self.length > 3 else None


@dataclass(frozen=True)
class RingTileCase(AttentionCase):
    """One step of ring attention against another rank's KV block.

    A ring of one rank never takes this path: the second half of the queries attends to all keys
    with no mask, and k and v are strided slices of the received block.
    """

    def inputs(self, random: RandomTensors) -> Tensors:
        x = {name: tensor.detach() for name, tensor in super().inputs(random).items()}
        return x | {"grad": random.normal(self.batch, self.length, self.heads, self.value_size)}

    def _second_half(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)[:, :, self.length // 2 :]

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        def call(x: Tensors) -> Tensors:
            q, k, v = pad_heads(kernel, *(x[name].transpose(1, 2) for name in "qkv"))
            q, grad = q[:, :, self.length // 2 :], self._second_half(x["grad"])
            grad = F.pad(grad, (0, v.shape[3] - self.value_size))
            block = torch.cat([k.transpose(1, 2), v.transpose(1, 2)], 3).transpose(1, 2)
            k, v = block.split([k.shape[3], v.shape[3]], 3)
            out, lse = block_attention(q, k, v, Mask(), kernel)
            _, grad_k, grad_v = block_attention_backward([grad, q, out, lse], k, v, Mask(), kernel)
            return {
                "out": out[..., : self.value_size],
                "lse": lse,
                "grad_k": grad_k[..., : self.head_size],
                "grad_v": grad_v[..., : self.value_size],
            }

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        leaves = [x[name].transpose(1, 2).detach().requires_grad_() for name in "kv"]
        k, v = (rounded(t.repeat_interleave(self.heads // self.kv_heads, 1)) for t in leaves)
        scores = rounded(self._second_half(x["q"]) @ k.mT * self.head_size**-0.5)
        out = rounded(rounded(scores.softmax(-1)) @ v)
        grad_k, grad_v = torch.autograd.grad(out, leaves, self._second_half(x["grad"]))
        lse = scores.detach().logsumexp(-1)
        return {"out": out.detach(), "lse": lse, "grad_k": grad_k, "grad_v": grad_v}


@dataclass(frozen=True)
class ImageAttentionCase(AttentionCase):
    """A vision encoder's attention, with no causal mask: each document is an image."""

    causal = False

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        lengths = [length for row in Documents(self.starts()).lengths for length in row]
        grids, pixels = [(1, n) for n in lengths], [torch.empty(n, 0) for n in lengths]
        batch = ImageBatch(grids, pixels, merge_size=1).moved(lambda tensor: tensor.to(device))

        def call(x: Tensors) -> Tensors:
            q, k, v = (x[name].flatten(0, 1) for name in "qkv")
            return {"out": image_attention(q, k, v, batch, kernel).unflatten(0, (self.batch, -1))}

        return call
