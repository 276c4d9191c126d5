"""Builds one rank's objects from a `Job`: meshes, the sharded model, optimizer and loader."""

from functools import partial

import torch
from torch import Tensor

from meshmoe.launch.watchdog import SECONDS_TO_REPORT
from meshmoe.models.attention.kernels import attention_candidates
from meshmoe.models.layers.module import ParameterSpec
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus, open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.engine.frozen import FrozenModel, InitialModel
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.engine.objective import SequenceGroup, make_objective
from meshmoe.trainer.engine.step import Stepper
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.optim.gradients import LossScale
from meshmoe.trainer.optim.optimizer import Optimizer
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.apply import shard_model
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.pretrained.initial import InitialWeights, initial_weights
from meshmoe.trainer.pretrained.pinned import Hasher
from meshmoe.trainer.pretrained.source import WeightSource, load_shard
from meshmoe.trainer.pretrained.teacher import teacher_source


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
    targets: dict[str, tuple[ParameterSpec | None, Tensor, tuple[int, ...]]]
    targets = {shard.name: (shard.spec, shard.weight, shard.offsets) for shard in model.shards}
    targets |= {name: (None, one, (0,) * one.ndim) for name, one in model.buffers().items()}
    for name in source.shapes:
        if name in targets and targets[name][1].numel():
            load_shard(source, name, *targets[name])


def _loaded_model(job: Job, meshes: Meshes, source: WeightSource | None) -> ShardedModel:
    model = shard_model(job, meshes, given=source.shapes if source else ())
    if source is not None:
        _load(model, source)
    return model


def build_stepper(job: Job, model: ShardedModel, teacher: ShardedModel | None = None) -> Stepper:
    """Give the model its objective and its optimizer."""
    config, meshes, sequence = job.config, model.meshes, model.meshes["sequence"]
    group = SequenceGroup(sequence.size, partial(collectives.all_reduce, axis=sequence))
    objective = make_objective(config, group if sequence.size > 1 else None)
    frozen = None if teacher is None else FrozenModel(teacher)
    if config.objective.kind == "dpo":
        frozen = InitialModel(model)
    return Stepper(
        model,
        objective,
        Optimizer(model, config),
        LossScale(meshes.device, dynamic=job.scales_loss),
        config.train.max_grad_norm,
        config.seed,
        frozen,
    )


def build(
    job: Job,
    device: torch.device,
    corpus: Corpus | None = None,
    first: InitialWeights | None = None,
    timeout: float | None = None,
    hasher: Hasher | None = None,
) -> Run:
    """Build this rank's `Run`. Every rank must call it, with the process group initialised.

    The weights come from `first`, or else as the config says. `timeout` is that of the model's
    collectives, in seconds. `hasher` checks the base of a teacher that was trained with LoRA.
    """
    config = job.config
    assert config.model.vocab_size is not None
    _require_attention_kernel(job, device)
    corpus = corpus or open_corpus(config)
    timeout = timeout or config.parallel.timeout_seconds + SECONDS_TO_REPORT
    meshes = Meshes(job.layout, device, timeout, job.balance_ranks, overlaps=job.stages.overlaps)
    model = _loaded_model(job, meshes, (first or initial_weights(config)).source)
    teacher = None
    if job.teacher is not None:
        teacher_job = job.teacher_job()
        if teacher_job.layout != job.layout:
            meshes = Meshes(teacher_job.layout, device, timeout)
        teacher = _loaded_model(teacher_job, meshes, teacher_source(job.teacher, hasher))
    loader = Loader(
        vocabulary=config.model.vocab_size,
        global_batch_size=config.train.global_batch_size,
        micro_batch_size=job.micro_batch_size,
        rank=meshes["data"].rank,
        ranks=meshes["data"].size,
        device=device,
        separates_documents=job.separates_documents,
        merge_size=config.model.vision.merge_size,
    )
    stepper = build_stepper(job, model, teacher)
    return Run(job, corpus, loader, stepper, Position(skips=config.data.skip_steps))
