"""Lets a frozen vision encoder on ranks of its own work one step ahead of the decoder."""

from concurrent.futures import Future

import torch
import torch.distributed as dist

from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.vision.encoder import ShardedEncoder
from meshmoe.trainer.parallel.world import WATCHED_TIMEOUT, new_gloo_group


class Lookahead:
    """Encodes the next step's images, on one of the encoder's ranks."""

    def __init__(self, encoder: ShardedEncoder, group: dist.ProcessGroup) -> None:
        self._encoder, self._group = encoder, group

    @staticmethod
    def of(encoder: ShardedEncoder | None, job: Job) -> "Lookahead | None":
        """Return this rank's, if it has one. Every rank must call it."""
        if encoder is None or encoder.is_trained or not job.config.vision_plan.own_ranks:
            return None
        ranks = list(range(job.first_vision_rank, job.world_size))
        group = new_gloo_group(WATCHED_TIMEOUT, ranks)
        return None if encoder.local is None else Lookahead(encoder, group)

    def encode(self, read: Future) -> None:
        """Encode the images of `Run.inputs`, unless a rank has failed to read its own."""
        is_ready = torch.tensor(int(read.exception() is None))
        dist.all_reduce(is_ready, dist.ReduceOp.MIN, self._group)
        if is_ready:
            self._encoder.encode(read.result()[1].model)
