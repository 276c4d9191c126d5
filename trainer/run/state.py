"""A live run as a checkpoint sees it: named pieces of whole tensors, and a little JSON."""

import math
from collections.abc import Iterator

import torch

from meshmoe.models.build import skeleton
from meshmoe.models.layers.parameters import PLAIN
from meshmoe.trainer.checkpoint.format import (
    DATA_SOURCE,
    FORMER_SOURCE,
    MODEL,
    OPTIMIZER,
    ROUTER_BIAS,
    TRAINING_DATA,
    DataCount,
    LossScaleState,
    RunState,
)
from meshmoe.trainer.checkpoint.planners import Piece
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.storage import read_into
from meshmoe.trainer.config.schema import to_plain
from meshmoe.trainer.engine.loop import Run, StepResult
from meshmoe.trainer.metrics.rows import finite
from meshmoe.trainer.parallel.plans import select_frozen


def _pieces(run: Run) -> Iterator[tuple[str, Piece, bool]]:
    """All that this rank holds, and whether it is the one to write each. Replicas take turns."""
    model, states = run.stepper.model, run.stepper.optimizer.state
    for index, shard in enumerate(model.shards):
        piece = Piece(shard.weight, shard.offsets, shard.shape, shard.spec.axes)
        writes = index % shard.replicas == shard.replica
        yield f"{MODEL}{shard.name}", piece, writes
        for key, tensor in states.get(shard.name, {}).items():
            yield f"{OPTIMIZER}{shard.name}/{key}", piece._replace(tensor=tensor), writes
    for name, buffer in model.buffers().items():
        whole, axis = torch.atleast_1d(buffer), "choice" if name.endswith(ROUTER_BIAS) else PLAIN
        piece = Piece(whole, (0,) * whole.ndim, tuple(whole.shape), (axis,) * whole.ndim)
        yield f"{MODEL}{name}", piece, model.meshes["stage"].rank == 0


def pieces_to_write(run: Run) -> dict[str, Piece]:
    return {name: piece for name, piece, writes in _pieces(run) if writes}


def describe_state(
    run: Run, result: StepResult, eval_loss: float | None, tokens: int, wandb_id: str
) -> RunState:
    job, scale = run.job, run.stepper.loss_scale
    config = job.resolved_config()
    batch = config.train.global_batch_size
    samples = run.start.first_sample(result.step, batch) + batch
    scaling = LossScaleState(float(scale.value), int(scale.calm_steps)) if scale.dynamic else None
    return RunState(
        step=result.step,
        tokens=tokens,
        lr=result.lr,
        loss=finite(result.outcome.totals.loss),
        eval_loss=finite(eval_loss),
        optimizer_updates=int(run.stepper.optimizer.updates),
        loss_scale=scaling,
        data=_data_counts(run, samples),
        tokenizer={
            "name": config.data.tokenizer,
            "vocab_size": config.model.vocab_size,
            "fingerprint": run.corpus.tokenizer_fingerprint,
            "stop_tokens": sorted(run.stop_tokens),
        },
        wandb_id=wandb_id,
        layout=job.layout.shown_views,
        config=to_plain(config),
        unseen_fraction=min(run.start.unseen_fraction, config.data.eval_fraction),
        diverged=result.diverged or not math.isfinite(eval_loss or 0),
    )


def _data_counts(run: Run, samples: int) -> dict[str, DataCount]:
    mixture = run.corpus.train.led_by(run.start.leads)
    counts = {TRAINING_DATA: DataCount(samples, run.corpus.fingerprint)}
    for name, count in mixture.counts(samples).items():
        tokens = mixture.sources[name].tokens
        counts[DATA_SOURCE + name] = DataCount(count, tokens.fingerprint, tokens.checksum)
    former = run.start.former.items()
    return counts | {FORMER_SOURCE + known: DataCount(count, known) for known, count in former}


def _frozen_in(run: Run, state: RunState | None) -> list[str]:
    patterns = state.config["train"].get("freeze") if state else None
    return select_frozen(skeleton(run.job.config.model), patterns) if patterns else []


def restore(run: Run, checkpoint: Checkpoint, state: RunState | None) -> None:
    """Without `state`, only the weights and the routers' bias."""
    stepper, saved = run.stepper, checkpoint.tensors
    same_rule = state and state.config["optimizer"]["kind"] == run.job.config.optimizer.kind
    thawed = tuple(f"{OPTIMIZER}{name}{end}" for name in _frozen_in(run, state) for end in "./")
    pieces = {}
    for name, piece, _ in _pieces(run):
        # What the run has only now turned on or thawed starts from zero.
        optional = name.endswith((ROUTER_BIAS, "/momentum")) or name.startswith(thawed)
        new = optional and name not in saved
        if not new and (same_rule or name.startswith(MODEL)):
            pieces[name] = piece
    read_into(checkpoint, pieces)
    if state and same_rule:
        stepper.optimizer.updates.fill_(state.optimizer_updates)
    if state and state.loss_scale and stepper.loss_scale.dynamic:
        stepper.loss_scale.value.fill_(state.loss_scale.value)
        stepper.loss_scale.calm_steps.fill_(state.loss_scale.calm_steps)
