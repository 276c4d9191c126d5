"""Builds one rank's objects from a `Job`: meshes, the sharded model, optimizer and loader."""

import torch

from meshmoe.launch.watchdog import SECONDS_TO_REPORT
from meshmoe.models.attention.kernels import attention_candidates
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus, open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.engine.objective import Objective
from meshmoe.trainer.engine.step import Stepper
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.optim.gradients import LossScale
from meshmoe.trainer.optim.optimizer import Optimizer, weight_decays
from meshmoe.trainer.parallel.apply import shard_model
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.pretrained.initial import InitialWeights, initial_weights
from meshmoe.trainer.pretrained.source import WeightSource


def _require_attention_kernel(job: Job, device: torch.device) -> None:
    config, requested = job.config, job.config.kernels.attention
    case = config.train.seq_length, job.separates_documents
    capable = ["auto"]
    for precision in sorted(job.precisions) if requested != "auto" else []:
        capable += attention_candidates(config.model, device, DTYPES[precision], *case)
    if requested not in capable:
        masks = ", with document masks" if job.separates_documents else ""
        install = " It needs sm90 and the flash_attn_3 package." if requested == "flash3" else ""
        raise UserError(
            f"kernels.attention={requested} can run no layer of this model on this {device.type} "
            f"device in {job.precision}{masks}.{install} "
            f"Use one of {', '.join(dict.fromkeys(capable))}."
        )


def _load(model: ShardedModel, source: WeightSource) -> None:
    """Read each local shard and buffer from the source."""
    targets = {shard.name: (shard.weight, shard.offsets) for shard in model.shards}
    targets |= {name: (buffer, (0,) * buffer.ndim) for name, buffer in model.buffers().items()}
    for name in source.shapes:
        if name in targets and targets[name][0].numel():
            source.read(name, *targets[name])


def build_stepper(job: Job, model: ShardedModel) -> Stepper:
    """Give the model its objective and its optimizer."""
    config, meshes, objective = job.config, model.meshes, Objective(job.config.model.mtp)
    objective.attach(model.modules())
    decays = weight_decays(model.meta_model, config.optimizer)
    return Stepper(
        model,
        objective,
        Optimizer(model.trained, decays, config.optimizer, meshes, model.dtype),
        LossScale(meshes.device, dynamic=job.scales_loss),
        config.train.max_grad_norm,
        config.seed,
    )


def build(
    job: Job,
    device: torch.device,
    corpus: Corpus | None = None,
    first: InitialWeights | None = None,
    timeout: float | None = None,
) -> Run:
    """Build this rank's `Run`. Every rank must call it, with the process group initialised.

    The weights come from `first`, or else as the config says. `timeout` is that of the model's
    collectives, in seconds.
    """
    config = job.config
    assert config.model.vocab_size is not None
    _require_attention_kernel(job, device)
    corpus = corpus or open_corpus(config)
    timeout = timeout or config.parallel.timeout_seconds + SECONDS_TO_REPORT
    meshes = Meshes(job.layout, device, timeout, job.balance_ranks)
    source = (first or initial_weights(config)).source
    model = shard_model(job, meshes, given=source.shapes if source else ())
    if source is not None:
        _load(model, source)
    loader = Loader(
        vocabulary=config.model.vocab_size,
        global_batch_size=config.train.global_batch_size,
        micro_batch_size=job.micro_batch_size,
        rank=meshes["data"].rank,
        ranks=meshes["data"].size,
        device=device,
        separates_documents=job.separates_documents,
    )
    return Run(
        job, corpus, loader, build_stepper(job, model), Position(skips=config.data.skip_steps)
    )
