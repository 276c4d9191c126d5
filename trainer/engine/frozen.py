"""The frozen model that an objective compares with: DPO's reference, or a teacher."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from meshmoe.launch.watchdog import note_progress
from meshmoe.models.context import PassContext
from meshmoe.models.layers.head import LossFunction
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.micro_batch import Choices, local_micro_batch
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.vision.encoder import LoadedImages
from meshmoe.trainer.parallel.vision.exchange import Features


class FrozenWork(NamedTuple):
    """The micro-batches for a frozen model, and what its head computes."""

    batches: Sequence[Batch]
    images: LoadedImages | None
    head: LossFunction
    forced: Sequence[Choices] | None = None
    record: Callable[[PassContext], None] = lambda _: None  # called after each pass


# From a micro-batch's index to the head's output, which is None on a rank without the head.
Outputs = Callable[[int], Tensor | None]


class FrozenModel:
    """A sharded model that is only run forward. On its own, it is a teacher."""

    def __init__(self, model: ShardedModel) -> None:
        self.model = model

    def outputs(self, work: FrozenWork) -> Outputs:
        """Run the micro-batches: each when it is asked for, or all now if a pipeline follows."""
        if self.model.pipeline is not None:
            return self._run_all(work)
        features = self.model.image_features(work.images)
        return lambda index: self._run(work, features, [index])[0]

    def _run_all(self, work: FrozenWork) -> Outputs:
        features = self.model.image_features(work.images)
        return self._run(work, features, range(len(work.batches))).__getitem__

    def _run(
        self, work: FrozenWork, features: Features, indices: Sequence[int]
    ) -> list[Tensor | None]:
        outputs = []
        with record_function("frozen model"), self.model.inference():
            for index in indices:
                forced = work.forced[index] if work.forced else None
                batch = local_micro_batch(
                    self.model,
                    work.batches[index],
                    forced,
                    loss=work.head,
                    image_features=features.of(index),
                )
                outputs.append(self.model.forward(batch))
                work.record(batch.context)
                note_progress()
        return outputs


class InitialModel(FrozenModel):
    """DPO's reference: the trained model itself, with the values that it started from.

    It keeps a copy of only the shards that training changes, which under LoRA are the adapters, and
    swaps them in for its passes.
    """

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.tensors: dict[str, Tensor] = {}  # local shards and buffers, by name
        self.capture()

    def capture(self) -> None:
        """Take the model as it is now for the reference."""
        live = {shard.name: shard.weight for shard in self.model.trained} | self.model.buffers()
        self.tensors.clear()
        self.tensors |= {name: tensor.clone() for name, tensor in live.items()}

    def outputs(self, work: FrozenWork) -> Outputs:
        with self._swapped_in():
            return self._run_all(work)

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        live = {shard.name: shard.weight for shard in self.model.shards} | self.model.buffers()
        for name, kept in self.tensors.items():
            current = live[name].clone()
            live[name].copy_(kept)
            kept.copy_(current)
