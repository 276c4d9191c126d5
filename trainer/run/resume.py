"""Decides where a run starts, and refuses a config that cannot continue from there.

In order of precedence, a run

1. *resumes* from its newest good checkpoint in `run_dir`. No fixed key may have changed;
2. *branches* from `checkpoint.resume_from`, with all of its state. Changes get a warning;
3. takes only the weights of `checkpoint.init_from`, and starts at step 1;
4. starts from scratch, or from `model.path`.
"""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch.distributed as dist

from meshmoe.models.build import meta_model
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.changes import WEIGHT_SOURCE_KEYS, ConfigDiff
from meshmoe.trainer.checkpoint.format import DATA_SOURCE, ROUTER_BIAS, TRAINING_DATA, RunState
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged, raise_if_damaged
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.data.tokens import Tokens
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.metrics.folder import require_usable
from meshmoe.trainer.parallel.world import broadcast_object
from meshmoe.trainer.pretrained.added_tokens import with_stored_vocabulary
from meshmoe.trainer.pretrained.initial import is_dense
from meshmoe.trainer.pretrained.saved import model_config
from meshmoe.trainer.pretrained.source import saved_shapes
from meshmoe.trainer.pretrained.upcycle import dense_config
from meshmoe.trainer.run.ramp import ramp_offset, require_ramp_fits
from meshmoe.trainer.stores import Location, absolute

Origin = Literal["run_dir", "checkpoint.resume_from", "checkpoint.init_from"]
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
        _require_same_pretrained_model(checkpoint, diff)
    elif resumes and diff.under(*WEIGHT_SOURCE_KEYS):
        _require_same_run(job, diff.in_fixed_keys())
    if start.state is not None:
        _require_same_tokenizer(corpus, checkpoint)
    _require_same_adapters(job, start.origin, checkpoint, diff)
    _require_same_shape(job, start.origin, checkpoint, diff)
    if (state := start.state) is None:
        start.warnings += _with_heading("the model differs from the checkpoint's", diff.in_model())
        return start

    if not resumes and state.step >= job.steps:
        raise UserError(
            f"checkpoint.resume_from is at step {state.step}, and the run ends at step "
            f"{job.steps}. Raise train.steps, or use checkpoint.init_from to start at step 1."
        )
    start.position, new_sources = _data_position(job, corpus, state, diff)
    if resumes:
        _require_same_run(job, diff.in_fixed_keys() + _replaced_data(corpus, state, new_sources))
    _require_skips_in_future(job, state, diff)
    require_ramp_fits(job, state)

    if resumes and diff.saved["callbacks"] and not job.config.callbacks:
        start.warnings.append("the run had callbacks, and runs without them unless you name them")
    start.changes = _describe_changes(job, diff, start.position, new_sources)
    heading = "these changes since the checkpoint change what is learnt"
    start.warnings += _with_heading(heading, start.changes)
    if settings := job.config.model.moe.layout_dependent_settings():
        heading = f"with {' and '.join(settings)}, another layout changes what is learnt"
        start.warnings += _with_heading(heading, diff.in_batch_split())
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


# Checks of the config against the checkpoint.


def _require_same_run(job: Job, differences: list[str]) -> None:
    if not differences:
        return
    folder = job.config.run_dir
    (problem,) = _with_heading(f"{folder} holds a run with other settings", differences)
    overrides = f"checkpoint.resume_from={shlex.quote(str(folder))}"
    if job.config.checkpoint.init_from:
        overrides = f"checkpoint.init_from=null {overrides}"
    raise UserError(
        f"{problem}\nGo back to what it had, or choose another run_dir. To branch from this "
        f"run there, add {overrides}"
    )


def _require_same_pretrained_model(checkpoint: Checkpoint, diff: ConfigDiff) -> None:
    if lines := diff.under("model.path", "model.revision"):
        raise UserError(
            f"checkpoint.resume_from continues with the weights of {checkpoint.folder}, and would "
            f"not load another model's ({lines[0]}). Drop one of the two."
        )


def _require_same_tokenizer(corpus: Corpus, checkpoint: Checkpoint) -> None:
    saved, fingerprint = checkpoint.state.tokenizer, corpus.tokenizer_fingerprint
    if fingerprint is not None and saved.get("fingerprint") not in (None, fingerprint):
        raise UserError(
            f"{checkpoint.folder} was trained with the tokenizer {saved['name']}, and this data "
            f"is made with {corpus.tokenizer}, whose ids differ. Use data made with the first."
        )


def _require_same_adapters(
    job: Job, origin: Origin, checkpoint: Checkpoint, diff: ConfigDiff
) -> None:
    """Adapters continue as they are. Only `init_from` may add them to a run, or merge them."""
    lora = job.config.lora
    if origin == "checkpoint.init_from" and not (lora and checkpoint.has_adapters):
        return
    changes = diff.under("lora.apply_modules", "lora.rank", "lora.alpha")
    if origin == "checkpoint.init_from" and job.config.model.upcycle:
        changes += diff.under("model.upcycle")
    if origin == "run_dir":
        _require_same_run(job, changes)
    if changes:
        (problem,) = _with_heading(
            f"The adapters differ from those of {checkpoint.folder}", changes
        )
        remedy = "start from its weights with checkpoint.init_from"
        if origin == "checkpoint.init_from":
            remedy = "export it, and adapt the export"
        raise UserError(f"{problem}\nGo back to the values on the left, or {remedy}.")


def _require_same_shape(job: Job, origin: Origin, checkpoint: Checkpoint, diff: ConfigDiff) -> None:
    model = job.config.model
    if origin == "checkpoint.init_from":  # may upcycle, add tokens, add or drop MTP or an encoder
        model = replace(model, mtp=model_config(checkpoint).mtp)
        if not (model.vision and model_config(checkpoint).vision):
            model = replace(model, vision=model_config(checkpoint).vision)
        if model.upcycle and is_dense(checkpoint):
            model = dense_config(model)
        model = with_stored_vocabulary(model, checkpoint.state.config["model"]["vocab_size"])
    stored = checkpoint.model_shapes
    if checkpoint.has_adapters:
        stored = saved_shapes(meta_model(model_config(checkpoint)))
    needed, saved = (
        {name: shape for name, shape in shapes.items() if not name.endswith(ROUTER_BIAS)}
        for shapes in (saved_shapes(meta_model(model)), stored)
    )
    if needed == saved:
        return

    if origin == "run_dir":
        remedy = "choose another run_dir"
    elif origin == "checkpoint.init_from" and model.moe_layers and is_dense(checkpoint):
        remedy = "add model.upcycle=true to give a dense model experts"
    else:
        remedy = f"change {origin}"
    heading = f"The model's shape differs from that of {checkpoint.folder}"
    (problem,) = _with_heading(heading, diff.in_model_shape()) or [f"{heading}."]
    raise UserError(f"{problem}\nGo back to the values on the left, or {remedy}.")


def _require_skips_in_future(job: Job, state: RunState, diff: ConfigDiff) -> None:
    applied = {first for first, _ in diff.saved["data.skip_steps"]}
    for first, last in job.config.data.skip_steps:
        if first <= state.step and first not in applied:
            raise UserError(
                f"data.skip_steps: steps {first} to {min(last, state.step)} are learnt already. To "
                "skip them, branch from an earlier checkpoint with checkpoint.resume_from."
            )


def _with_heading(heading: str, lines: list[str]) -> list[str]:
    """Return one message with the lines indented under a heading, or none if there are no lines."""
    return ["\n  ".join([f"{heading}:", *lines])] if lines else []


# The position in the data.


def _data_position(
    job: Job, corpus: Corpus, state: RunState, diff: ConfigDiff
) -> tuple[Position, list[str]]:
    """Return where reading continues, and the names of the sources that are new to the run.

    Sources are matched by the fingerprint of their tokens, so they may be renamed or moved. Each
    gets an offset: how many more samples it has given than today's mixture would have drawn.
    """
    # With another sequence length, continue from the same token, rounded up to a sample.
    old_length, length = diff.saved["train.seq_length"], job.config.train.seq_length
    counts = {
        key: (one.samples * old_length + length - 1) // length for key, one in state.data.items()
    }
    fingerprints = {key: one.fingerprint for key, one in state.data.items()}
    if len(fingerprints) > 1:  # older checkpoints have only this entry, for their one source
        del fingerprints[TRAINING_DATA]
    # If two sources had the same tokens, the larger count wins.
    read = {fingerprints[key]: counts[key] for key in sorted(fingerprints, key=counts.__getitem__)}

    samples, offsets, new_sources, in_use = counts[TRAINING_DATA], {}, [], set()
    for name, drawn in corpus.train.counts(samples).items():
        tokens = corpus.train.sources[name].tokens
        in_use.add(tokens.fingerprint)
        if tokens.fingerprint not in read or _is_rewritten(tokens, state):
            new_sources.append(name)
            offsets[name] = -drawn
        elif fingerprints.get(DATA_SOURCE + name) == tokens.fingerprint:
            offsets[name] = counts[DATA_SOURCE + name] - drawn
        else:
            offsets[name] = read[tokens.fingerprint] - drawn

    dropped = {fingerprint: n for fingerprint, n in read.items() if fingerprint not in in_use}
    train, skips = job.config.train, job.config.data.skip_steps
    position = Position(state.step, samples, (), offsets, dropped)
    position = position.skipping(skips, diff.saved["data.skip_steps"], train.batch_sizes)
    position = replace(position, ramp_offset=ramp_offset(train, state))
    if len(new_sources) < len(offsets):  # evaluation must keep clear of what has been trained on
        unseen = min(state.unseen_fraction, diff.saved["data.eval_fraction"])
        position = replace(position, unseen_fraction=unseen)
    return position, new_sources


def _is_rewritten(tokens: Tokens, state: RunState) -> bool:
    """Return whether the full checksum shows a change that the sampled fingerprint missed."""
    if (checksum := tokens.checksum) is None:
        return False
    scheme = checksum.partition(":")[0]
    saved = (one.checksum for one in state.data.values() if one.fingerprint == tokens.fingerprint)
    comparable = {one for one in saved if one and one.partition(":")[0] == scheme}
    return bool(comparable) and checksum not in comparable


def _replaced_data(corpus: Corpus, state: RunState, new_sources: list[str]) -> list[str]:
    """Describe each source that has kept its name but not its tokens. Added sources are allowed."""
    files = listed(corpus.skipped_files[:3])
    hint = f". If it has trained on {files}, rename those: they count as held out" if files else ""
    return [
        f"{corpus.train.sources[name].tokens.source} is not the data that the run has read{hint}"
        for name in new_sources
        if name == SINGLE_SOURCE or DATA_SOURCE + name in state.data
    ]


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
