"""Converts between a live run and a checkpoint: named slices of global tensors, and a `RunState`.

Slices are described by their global offsets, so nothing saved depends on the parallel layout.
"""

import math
from collections.abc import Iterator

import torch

from meshmoe.models.adapters import is_adapter
from meshmoe.models.build import meta_model
from meshmoe.models.layers.parameters import PLAIN
from meshmoe.models.vision.encoder import VISION
from meshmoe.trainer.checkpoint.format import (
    DATA_SOURCE,
    FORMAT,
    FORMER_SOURCE,
    MODEL,
    OPTIMIZER,
    PLAIN_FORMAT,
    REFERENCE,
    ROUTER_BIAS,
    TRAINING_DATA,
    DataCount,
    LossScaleState,
    RunState,
)
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.storage import TensorSlice, load_slices
from meshmoe.trainer.config.schema import to_plain
from meshmoe.trainer.engine.frozen import InitialModel
from meshmoe.trainer.engine.loop import Run, StepResult
from meshmoe.trainer.metrics.jsonl import finite_or_none
from meshmoe.trainer.parallel.plans import select_frozen


def _local_slices(run: Run) -> Iterator[tuple[str, TensorSlice, bool]]:
    """Yield the name of each slice on this rank, the slice, and whether this rank writes it."""
    model, optimizer_state = run.stepper.model, run.stepper.optimizer.state
    frozen = run.stepper.frozen
    reference = frozen.tensors if isinstance(frozen, InitialModel) else {}
    for index, shard in enumerate(model.shards):
        if run.job.config.lora and not is_adapter(shard.name):
            continue
        weight = TensorSlice(shard.weight, shard.offsets, shard.shape, shard.spec.stored_axes)
        writes = index % shard.replicas == shard.replica  # replicas take turns, to spread the I/O
        yield f"{MODEL}{shard.name}", weight, writes
        for key, stored in optimizer_state.get(shard.name, {}).items():
            decode = None if stored.scales is None else stored.decode
            state = weight._replace(tensor=stored.values, decode=decode)
            yield f"{OPTIMIZER}{shard.name}/{key}", state, writes
        if shard.name in reference:
            yield f"{REFERENCE}{shard.name}", weight._replace(tensor=reference[shard.name]), writes
    # Buffers are replicated within a pipeline stage, so its first rank writes them.
    for name, buffer in model.buffers().items():
        tensor = torch.atleast_1d(buffer)
        axes = ("choice" if name.endswith(ROUTER_BIAS) else PLAIN,) * tensor.ndim
        unsharded = TensorSlice(tensor, (0,) * tensor.ndim, tuple(tensor.shape), axes)
        yield f"{MODEL}{name}", unsharded, (writes := model.meshes["stage"].rank == 0)
        if name in reference:
            initial = unsharded._replace(tensor=torch.atleast_1d(reference[name]))
            yield f"{REFERENCE}{name}", initial, writes


def slices_to_save(run: Run) -> dict[str, TensorSlice]:
    """Return the slices that this rank writes, as views of the live tensors."""
    return {name: local for name, local, writes in _local_slices(run) if writes}


def capture_state(
    run: Run, result: StepResult, eval_loss: float | None, tokens: int, wandb_id: str
) -> RunState:
    """Return everything but the tensors that a checkpoint after this step holds."""
    job, scale = run.job, run.stepper.loss_scale
    config = job.resolved_config()
    samples = run.start.samples_after(result.step, config.train.batch_sizes)
    scaling = LossScaleState(float(scale.value), int(scale.calm_steps)) if scale.dynamic else None
    return RunState(
        step=result.step,
        tokens=tokens,
        lr=result.lr,
        loss=finite_or_none(result.outcome.totals.loss),
        eval_loss=finite_or_none(eval_loss),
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
        format=FORMAT if config.lora or config.objective.kind == "dpo" else PLAIN_FORMAT,
        unseen_fraction=min(run.start.unseen_fraction, config.data.eval_fraction),
        diverged=result.diverged or not math.isfinite(eval_loss or 0),
        expert_load=result.outcome.totals.load.counts.tolist() or None,
        ramp_offset=run.start.ramp_offset,
        stop_reason=result.stop_reason,
    )


def _data_counts(run: Run, samples: int) -> dict[str, DataCount]:
    mixture = run.corpus.train.with_offsets(run.start.source_offsets)
    counts = {TRAINING_DATA: DataCount(samples, run.corpus.fingerprint)}
    for name, count in mixture.counts(samples).items():
        tokens = mixture.sources[name].tokens
        counts[DATA_SOURCE + name] = DataCount(count, tokens.fingerprint, tokens.checksum)
    for fingerprint, count in run.start.former.items():
        counts[FORMER_SOURCE + fingerprint] = DataCount(count, fingerprint)
    return counts


def _previously_frozen(run: Run, state: RunState | None) -> list[str]:
    patterns = state.config["train"].get("freeze") if state else None
    return select_frozen(meta_model(run.job.config.model), patterns) if patterns else []


def restore_reference(run: Run, checkpoint: Checkpoint) -> None:
    """Load as much of DPO's reference as the checkpoint has. The rest has never been trained."""
    reference = run.stepper.frozen
    assert isinstance(reference, InitialModel)
    for shard in run.stepper.model.shards:  # one that is frozen now may have been trained before
        if REFERENCE + shard.name in checkpoint.tensors and shard.name not in reference.tensors:
            reference.tensors[shard.name] = shard.weight.clone()
    saved = {name for name in checkpoint.tensors if name.startswith(REFERENCE)}
    load_slices(checkpoint, {name: one for name, one, _ in _local_slices(run) if name in saved})


def _load_8_bit_states(run: Run, checkpoint: Checkpoint, slices: dict[str, TensorSlice]) -> None:
    """Read those of the slices that hold codes in fp32, one at a time, and encode them."""
    for parameter, states in run.stepper.optimizer.state.items():
        for key, stored in states.items():
            name = f"{OPTIMIZER}{parameter}/{key}"
            if stored.scales is not None and name in slices:
                values = torch.empty_like(stored.values, dtype=torch.float32)
                load_slices(checkpoint, {name: slices[name]._replace(tensor=values, decode=None)})
                stored.load(values)


def restore(run: Run, checkpoint: Checkpoint, state: RunState | None) -> None:
    """Load a checkpoint into the run. Without `state`, load only the weights and buffers."""
    stepper = run.stepper
    same_optimizer = state and state.config["optimizer"]["kind"] == run.job.config.optimizer.kind
    frozen = tuple(
        f"{OPTIMIZER}{name}{end}" for name in _previously_frozen(run, state) for end in "./"
    )
    encoder = f"{OPTIMIZER}{VISION}."
    if not any(name.startswith(encoder) for name in checkpoint.tensors):
        frozen += (encoder,)  # the run has had no images to train on
    slices = {}
    for name, local, _ in _local_slices(run):
        # A router bias, momentum or parameter that has only now been turned on or unfrozen has no
        # saved state, and starts from zero. Anything else that is missing is damage.
        optional = name.endswith((ROUTER_BIAS, "/momentum")) or name.startswith(frozen)
        if optional and name not in checkpoint.tensors:
            continue
        if name.startswith((MODEL, OPTIMIZER) if same_optimizer else MODEL):
            slices[name] = local
    load_slices(checkpoint, {name: one for name, one in slices.items() if one.decode is None})
    _load_8_bit_states(run, checkpoint, slices)
    if isinstance(stepper.frozen, InitialModel):
        stepper.frozen.capture()
        if state is not None:
            restore_reference(run, checkpoint)
    if state and same_optimizer:
        stepper.optimizer.updates.fill_(state.optimizer_updates)
    if state and state.loss_scale and stepper.loss_scale.dynamic:
        stepper.loss_scale.value.fill_(state.loss_scale.value)
        stepper.loss_scale.calm_steps.fill_(state.loss_scale.calm_steps)
