"""Pairs a parameter's shard with its optimizer state, and cuts both into a kernel's chunks."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from meshmoe.trainer.config.train import OFFLOAD_BYTES
from meshmoe.trainer.optim.kernels.update import Chunk
from meshmoe.trainer.optim.offload import StateStreamer
from meshmoe.trainer.optim.rounding import GlobalIndex, noise_key
from meshmoe.trainer.optim.state import Stored
from meshmoe.trainer.parallel.placement import ParameterShard

_CHUNK_MULTIPLE = 256  # elements: whole blocks, and whole vectors of any fused kernel


@dataclass
class ShardState:
    """One shard as the update rules see it."""

    shard: ParameterShard
    states: dict[str, Stored]
    seed: int
    streamer: StateStreamer | None = None  # only if the states are in host memory

    @functools.cached_property
    def _keys(self) -> list[int]:
        return [noise_key(self.seed, self.shard.name, role) for role in ("weight", *self.states)]

    @functools.cached_property
    def _index(self) -> GlobalIndex:
        return GlobalIndex.of(self.shard.weight.shape, self.shard.shape, self.shard.offsets)

    def stateless_chunk(self, grad: Tensor) -> Chunk:
        """Return all of the weight, with this in place of its gradient, and without the states."""
        return Chunk(
            self.shard.weight.view(-1), grad.reshape(-1), [], self._keys[:1], self._index, 0
        )

    def chunks(self, weight: Tensor | None = None) -> Iterator[Chunk]:
        """Yield the shard in chunks whose states are on the device until the next is asked for.

        A `weight` stands in for the shard's. An empty shard has no chunk.
        """
        weight = (self.shard.weight if weight is None else weight).view(-1)
        grad, states, size = self.shard.grad.view(-1), list(self.states.values()), len(weight)
        state_bytes = sum(state.nbytes for state in states)
        lend = contextlib.nullcontext if self.streamer is None else self.streamer.on_device
        if self.streamer is not None and state_bytes > OFFLOAD_BYTES:
            size = size * OFFLOAD_BYTES // state_bytes // _CHUNK_MULTIPLE * _CHUNK_MULTIPLE
        for start in range(0, len(weight), max(size, 1)):
            stop = start + size
            with lend([state.span(start, stop) for state in states]) as lent:
                yield Chunk(
                    weight[start:stop], grad[start:stop], lent, self._keys, self._index, start
                )
