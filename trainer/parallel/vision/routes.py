"""Works out which rows of the encoder's output go to which of the decoder's ranks, and to where.

On the encoder's side each image token has one sender: a Ulysses rank holds a chunk of its
micro-batch, and the tensor ranks that replicate the chunk take its rows in turn. On the decoder's
side it goes to every rank that holds its position in a stage that reads features. Between two
ranks, tokens are sent in the order of the global batch, so both sides agree without a message.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshmoe.models.vision.images import token_count
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.context.ring import zigzag_positions
from meshmoe.trainer.parallel.vision.schedule import Schedule, Wave


class Route(NamedTuple):
    """This rank's part in a wave's all_to_all. The gradients return the same way."""

    output_rows: int  # of its encoder passes in the wave, concatenated
    owned: Tensor  # [N]: the rows of those that it sends
    sent: Tensor  # [replicas x N]: the row at each place of the send buffer
    places: Tensor  # [replicas, N]: the places of each owned row in that buffer
    input_splits: list[int]
    output_splits: list[int]
    order: Tensor  # sorts the received rows by micro-batch and position
    indices: list[Tensor]  # for each of the wave's micro-batches: into its hidden states' B x S


class _Tokens(NamedTuple):
    """Image tokens, with one entry in each array for each."""

    ids: np.ndarray  # into the global batch's rows x positions
    senders: np.ndarray  # global ranks
    rows: np.ndarray  # in the sender's output


class Routes:
    """Makes this rank's `Route` for each wave."""

    def __init__(self, job: Job, rank: int, *, sequence_parallel: bool) -> None:
        layout, length = job.layout, job.config.train.seq_length
        self._job, self._rank, self._length = job, rank, length
        # For each position: the first of a data rank's ranks that holds it, and its index there.
        cpu, tensor_shards = torch.device("cpu"), layout.tensor if sequence_parallel else 1
        by_ring = [zigzag_positions(length, n, layout.ring, cpu) for n in range(layout.ring)]
        self._local_length = length // (layout.ring * layout.ulysses * tensor_shards)
        shards, self._local_index = np.divmod(
            torch.cat(by_ring).argsort().numpy(), self._local_length
        )
        self._tensor_replicas = layout.tensor // tensor_shards
        self._holders = shards * self._tensor_replicas
        spans, reads = enumerate(job.stages.spans), job.config.model.takes_image_features
        readers = sorted({job.stages.rank_of(stage) for stage, span in spans if reads(span)})
        self._replicas = np.add.outer(
            np.array(readers) * layout.stage, range(self._tensor_replicas)
        )
        self._reads = rank < layout.world_size and layout.coordinate("pipeline", rank) in readers

    def route(self, schedule: Schedule, wave: Wave, move: Callable[[Tensor], Tensor]) -> Route:
        """Return this rank's route, with its tensors moved to the device."""
        job, rank, world_size = self._job, self._rank, self._job.world_size
        local = rank - job.first_vision_rank
        groups = [job.vision_layout.coordinate("data", local)] if local >= 0 else []
        ids, senders, rows = self._tokens(schedule, wave, groups, lambda row: True)
        ids, owned = ids[senders == rank], rows[senders == rank]
        receivers = (self._replicas.reshape(-1, 1) + self._first_receiver(schedule, ids)).ravel()
        by_receiver = np.lexsort((np.tile(ids, self._replicas.size), receivers))
        sent = np.tile(owned, self._replicas.size)[by_receiver]
        places = by_receiver.argsort().reshape(self._replicas.size, len(owned))
        passes = [one for group in groups for one in wave.passes[group]]
        output_rows = sum(self._chunk(schedule, one) for one in passes)

        data = job.layout.coordinate("data", rank)
        everyone = range(len(wave.passes) if self._reads else 0)
        ids, senders, _ = self._tokens(
            schedule, wave, everyone, lambda row: row // schedule.local_batch == data
        )
        first = rank % job.layout.stage // self._tensor_replicas * self._tensor_replicas
        is_local = self._first_receiver(schedule, ids) == first
        ids, senders = ids[is_local], senders[is_local]
        ids = ids[np.lexsort((ids, senders))]
        order = ids.argsort()
        sequences, positions = np.divmod(ids[order], self._length)
        micro_batches, sequences = np.divmod(sequences % schedule.local_batch, job.micro_batch_size)
        indices = sequences * self._local_length + self._local_index[positions]

        def moved(array: np.ndarray) -> Tensor:
            return move(torch.from_numpy(array))

        return Route(
            output_rows,
            moved(owned),
            moved(sent),
            moved(places),
            np.bincount(receivers, minlength=world_size).tolist(),
            np.bincount(senders, minlength=world_size).tolist(),
            moved(order),
            [moved(indices[micro_batches == index]) for index in wave.micro_batches],
        )

    def _first_receiver(self, schedule: Schedule, ids: np.ndarray) -> np.ndarray:
        """Return the lowest rank within a pipeline stage that holds each token."""
        sequences, positions = np.divmod(ids, self._length)
        ranks = self._job.layout.size("sequence")
        return sequences // schedule.local_batch * ranks + self._holders[positions]

    def _token_count(self, schedule: Schedule, image: int) -> int:
        return token_count(schedule.images[image].grid, self._job.config.model.vision.merge_size)

    def _chunk(self, schedule: Schedule, images: list[int]) -> int:
        """Return a Ulysses rank's tokens of an encoder micro-batch, with any padding."""
        tokens = sum(self._token_count(schedule, image) for image in images)
        return -(-tokens // self._job.vision_layout.ulysses)

    def _tokens(
        self,
        schedule: Schedule,
        wave: Wave,
        groups: range | list[int],
        wanted: Callable[[int], bool],
    ) -> _Tokens:
        """List the tokens that these encoder data ranks make, of the images in `wanted` rows."""
        layout, found = self._job.vision_layout, [np.empty((3, 0), np.int64)]
        for group in groups:
            first_rank, first_row = self._job.first_vision_rank + group * layout.size("sequence"), 0
            for members in wave.passes[group]:
                chunk, before = self._chunk(schedule, members), 0
                for index in members:
                    image, count = schedule.images[index], self._token_count(schedule, index)
                    if wanted(image.row):
                        ids = image.row * self._length + image.start + np.arange(count)
                        ulysses, rows = np.divmod(before + np.arange(count), chunk)
                        senders = first_rank + ulysses * layout.tensor + rows % layout.tensor
                        found.append(np.stack([ids, senders, first_row + rows]))
                    before += count
                first_row += chunk
        return _Tokens(*np.concatenate(found, 1))
