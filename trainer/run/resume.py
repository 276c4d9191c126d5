"""Decides where a run starts, and refuses a config that cannot continue from there.

In order of precedence, a run

1. *resumes* from its newest good checkpoint in `run_dir`. No fixed key may have changed;
2. *branches* from `checkpoint.resume_from`, with all of its state. Changes get a warning;
3. takes only the weights of `checkpoint.init_from`, and starts at step 1;
4. starts from scratch, or from `model.path`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.changes import WEIGHT_SOURCE_KEYS, ConfigDiff
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged, raise_if_damaged
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import require_usable
from meshmoe.trainer.parallel.world import broadcast_object
from meshmoe.trainer.run.compatibility import (
    Origin,
    require_same_adapters,
    require_same_pretrained_model,
    require_same_run,
    require_same_shape,
    require_same_tokenizer,
    require_skips_in_future,
    with_heading,
)
from meshmoe.trainer.run.data_position import data_position, replaced_data
from meshmoe.trainer.run.ramp import require_ramp_fits
from meshmoe.trainer.stores import Location, absolute

Verify = Callable[[Checkpoint], None]


@dataclass
class Start:
    """Where a run starts, and what the user should be told about that."""

    position: Position
    origin: Origin = "run_dir"
    """The config key that led to the checkpoint."""
    checkpoint: Checkpoint | None = None
    damaged: list[Location] = field(default_factory=list)
    """Newer checkpoints in `run_dir` that were skipped."""
    warnings: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    """The changes since the checkpoint that affect what is learnt."""

    @property
    def state(self) -> RunState | None:
        """The training state that the run continues, or None if it starts at step 1."""
        if self.checkpoint is None or self.origin == "checkpoint.init_from":
            return None
        return self.checkpoint.state


def require_run_dir(run_dir: str | None) -> None:
    """Refuse a `run_dir` that cannot be a run's folder."""
    folder = absolute(run_dir, "run_dir") if run_dir else None
    if folder is not None and history.is_checkpoint(folder):
        raise UserError(f"run_dir: {folder} is a checkpoint. Give it as checkpoint.resume_from.")
    require_usable(run_dir, has_checkpoints=bool(folder and history.saved_steps(folder)))


def agree_on_start(job: Job, corpus: Corpus) -> Start:
    """Return the same `Start` on every rank. A collective.

    Rank 0 decides. It broadcasts each checkpoint that it considers, so that all ranks share the
    work of checksumming it, and finally it broadcasts its decision.
    """
    if dist.get_rank() == 0:
        start = find_start(job, corpus, lambda one: _verify_on_all_ranks(broadcast_object(one)))
        return broadcast_object(start)
    message: Any
    while isinstance(message := broadcast_object(None), Checkpoint):
        with contextlib.suppress(Damaged):
            _verify_on_all_ranks(message)
    return message


def _verify_on_all_ranks(checkpoint: Checkpoint) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if not checkpoint.folder.is_dir():  # this is not damage, so it must not cause a rollback
        raise UserError(f"Rank {rank} cannot see {checkpoint.folder}. All nodes must share it.")
    by_rank: list[Any] = [None] * world_size
    local_files = checkpoint.files_to_check(rank, world_size)
    dist.all_gather_object(by_rank, checkpoint.find_damage(local_files))
    raise_if_damaged(checkpoint.folder, [problem for problems in by_rank for problem in problems])


def find_start(job: Job, corpus: Corpus, verify: Verify) -> Start:
    """Choose the checkpoint to start from, and check the job against it. It writes nothing.

    `verify` raises `Damaged` for a checkpoint whose files fail their checksums.
    """
    start = _choose_checkpoint(job, verify)
    if (checkpoint := start.checkpoint) is None:
        return start
    resumes = start.origin == "run_dir"
    diff = ConfigDiff(checkpoint.state.config, job.resolved_config())

    if checkpoint.state.average_of and start.state is not None:
        raise UserError(
            f"{start.origin}: {checkpoint.folder} is an average, and has no optimizer state to "
            "resume with. Start a new run from its weights with checkpoint.init_from."
        )
    # Causes are checked before their effects: another source model also has another shape.
    if start.origin == "checkpoint.resume_from":
        require_same_pretrained_model(checkpoint, diff)
    elif resumes and diff.under(*WEIGHT_SOURCE_KEYS):
        require_same_run(job, diff.in_fixed_keys())
    if start.state is not None:
        require_same_tokenizer(corpus, checkpoint)
    require_same_adapters(job, start.origin, checkpoint, diff)
    require_same_shape(job, start.origin, checkpoint, diff)
    if (state := start.state) is None:
        start.warnings += with_heading("the model differs from the checkpoint's", diff.in_model())
        return start

    if not resumes and state.step >= job.steps:
        raise UserError(
            f"checkpoint.resume_from is at step {state.step}, and the run ends at step "
            f"{job.steps}. Raise train.steps, or use checkpoint.init_from to start at step 1."
        )
    start.position, new_sources = data_position(job, corpus, state, diff)
    if resumes:
        require_same_run(job, diff.in_fixed_keys() + replaced_data(corpus, state, new_sources))
    require_skips_in_future(job, state, diff)
    require_ramp_fits(job, state)

    if resumes and diff.saved["callbacks"] and not job.config.callbacks:
        start.warnings.append("the run had callbacks, and runs without them unless you name them")
    start.changes = _describe_changes(job, diff, start.position, new_sources)
    heading = "these changes since the checkpoint change what is learnt"
    start.warnings += with_heading(heading, start.changes)
    if settings := job.config.model.moe.layout_dependent_settings():
        heading = f"with {' and '.join(settings)}, another layout changes what is learnt"
        start.warnings += with_heading(heading, diff.in_batch_split())
    return start


def _choose_checkpoint(job: Job, verify: Verify) -> Start:
    config = job.config
    start = Start(Position(skips=config.data.skip_steps))
    saved = history.saved_steps(absolute(config.run_dir, "run_dir")) if config.run_dir else {}
    if paths := list(saved.values()):
        try:
            found = history.newest_good(paths, verify)
        except Damaged as error:
            raise UserError(
                f"{error}\nNo good checkpoint is left. Restore one from a copy, or move "
                f"{paths[0].parent} away to start again from step 1."
            ) from None
        start.damaged = list(found.damaged)
    elif path := config.checkpoint.resume_from:
        start.origin = "checkpoint.resume_from"
        found = history.newest_good(history.candidates(start.origin, path), verify)
    elif path := config.checkpoint.init_from:
        start.origin = "checkpoint.init_from"
        found = history.newest_good(history.candidates(start.origin, path), verify)
    else:
        return start
    start.checkpoint, start.warnings = found.checkpoint, found.warnings()
    return start


def _describe_changes(
    job: Job, diff: ConfigDiff, position: Position, new_sources: list[str]
) -> list[str]:
    """Return the changed keys that affect what is learnt, followed by their side effects."""
    config, lines = job.config, diff.in_training()
    for name in new_sources:
        what = "the data" if name == SINGLE_SOURCE else f"data.sources.{name}"
        lines.append(f"{what} is not what the checkpoint read, so it is read from its start")
    if diff.saved["optimizer.kind"] != config.optimizer.kind:
        lines.append("the optimizer's state is reset")
    if diff.under("seed", "data.shuffle", "data.eval_fraction", "train.seq_length"):
        lines.append("the samples have another order, so this epoch repeats some and omits others")
    unseen = position.unseen_fraction
    if diff.under("data.eval_fraction") and unseen < config.data.eval_fraction:
        lines.append(f"only the last {unseen:g} of the data is evaluated: the rest is not unseen")
    return lines
