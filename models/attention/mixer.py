"""The token-mixer interface, and what a mixer finds in its context: document bounds and a cache."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from meshmoe.models.layers.module import Module, ParallelStyle

if TYPE_CHECKING:
    from meshmoe.models.context import PassContext


class TokenMixer(Module):
    """A module whose output for one token depends on other tokens of its sequence.

    Under tensor parallelism it is given every token, also with sequence parallelism on. It has no
    context style, so Ulysses and ring attention are refused unless a subclass states one.
    """

    parallel_style = ParallelStyle(tensor="mixer", context=None)

    def forward(self, x: Tensor, context: "PassContext") -> Tensor:
        """Map [B, S, H] to [B, S, H], causally and within each of `context.documents`."""
        raise NotImplementedError


class Documents:
    """The bounds of the documents that are packed into a micro-batch's full sequences.

    The lists stay on the host, so that nothing waits for the device. Like `PassContext`, this is
    not a dataclass, because FSDP would cast its tensors.
    """

    def __init__(self, starts: Tensor) -> None:
        """`starts` [B, S] is on the host, and true at each document's first token."""
        length, starts = starts.shape[1], starts.clone()
        starts[:, 0] = True
        indices = torch.arange(length)
        self.edges = [[*indices[row].tolist(), length] for row in starts]  # by row, from 0 to S
        self.lengths = [[b - a for a, b in itertools.pairwise(row)] for row in self.edges]
        self.longest = max(map(max, self.lengths))
        self.positions = indices - (indices * starts).cummax(1).values  # [B, S], in the document
        # The cu_seqlens of variable-length kernels, over all rows concatenated.
        self.offsets = torch.tensor([0, *itertools.chain(*self.lengths)]).cumsum(0).int()


class RecurrentState(NamedTuple):
    """What a recurrent mixer keeps of the tokens so far."""

    conv_inputs: Tensor  # [B, the last few tokens, channels]
    state: Tensor  # [B, heads, Dk, Dv]


class KVCache:
    """Each layer's keys and values, or its recurrent state, for decoding one token at a time."""

    def __init__(self) -> None:
        self.length = 0  # tokens that the model has seen
        self.mrope_shift: Tensor | None = None  # [B, 1, 3]: after images, from index to position
        self.states: dict[int, RecurrentState] = {}
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def append(self, layer: int, k: Tensor, v: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Add keys and values [B, heads, S, D], and return all that the last token attends to."""
        if layer in self._layers:
            old_k, old_v = self._layers[layer]
            k, v = torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)
        if window is not None:
            k, v = k[:, :, -window:], v[:, :, -window:]
        self._layers[layer] = k, v
        return k, v
