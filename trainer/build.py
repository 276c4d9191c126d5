"""From a job to one rank's live objects."""

import torch

from launch.watchdog import SECONDS_TO_REPORT
from trainer.config.job import Job
from trainer.data.corpus import Corpus, open_corpus
from trainer.data.loader import Loader
from trainer.data.position import Position
from trainer.loop import Run
from trainer.optim.loss_scale import LossScale
from trainer.optim.optimizer import Optimizer, weight_decays
from trainer.parallel.apply import shard_model
from trainer.parallel.mesh import Meshes
from trainer.step import Stepper


def collective_timeout(job: Job) -> float:
    return job.config.parallel.timeout_seconds + SECONDS_TO_REPORT


def build(job: Job, device: torch.device, corpus: Corpus | None = None) -> Run:
    """A collective: the process group must be up."""
    config = job.config
    assert config.model.vocab_size is not None
    corpus = corpus or open_corpus(config)
    meshes = Meshes(job.layout, device, collective_timeout(job), job.balance_ranks)
    model = shard_model(job, meshes)
    decays = weight_decays(model.whole, config.optimizer)
    stepper = Stepper(
        model,
        Optimizer(model.shards, decays, config.optimizer, meshes, model.dtype),
        LossScale(device, dynamic=job.scales_loss),
        config.train.max_grad_norm,
        config.seed,
    )
    loader = Loader(
        vocabulary=config.model.vocab_size,
        global_batch_size=config.train.global_batch_size,
        micro_batch_size=job.micro_batch_size,
        rank=meshes["data"].rank,
        ranks=meshes["data"].size,
        device=device,
    )
    return Run(job, corpus, loader, stepper, Position(skips=config.data.skip_steps))
