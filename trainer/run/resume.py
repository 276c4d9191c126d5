"""Decides where a run starts: at its own checkpoint, at another's, or from nothing."""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from meshmoe.models.build import skeleton
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.changes import ORIGINS, Changes
from meshmoe.trainer.checkpoint.format import DATA_SOURCE, ROUTER_BIAS, TRAINING_DATA, RunState
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged, require_whole
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.position import Position, skips_ahead
from meshmoe.trainer.data.sources import ONLY
from meshmoe.trainer.data.tokens import Tokens
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.metrics.folder import require_usable
from meshmoe.trainer.parallel.world import from_first_rank
from meshmoe.trainer.pretrained.grow import before_growth
from meshmoe.trainer.pretrained.source import shapes_of
from meshmoe.trainer.pretrained.start import is_dense
from meshmoe.trainer.pretrained.upcycle import dense_form

Origin = Literal["run_dir", "checkpoint.resume_from", "checkpoint.init_from"]
Check = Callable[[Checkpoint], None]


@dataclass
class Start:
    position: Position
    origin: Origin = "run_dir"
    checkpoint: Checkpoint | None = None
    damaged: list[Path] = field(default_factory=list)  # the run's own, and newer
    warnings: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # since the checkpoint, to what is learnt

    @property
    def state(self) -> RunState | None:
        """What is continued, besides the weights."""
        whole = self.checkpoint is not None and self.origin != "checkpoint.init_from"
        return self.checkpoint.state if self.checkpoint and whole else None

    def lines(self) -> list[str]:
        lines = [f"warning: {warning}" for warning in self.warnings]
        if self.checkpoint is not None:
            what = f"after step {self.position.step}" if self.state else "with the weights"
            lines.insert(
                0, f"{'resumes' if self.state else 'starts':<8} {what} of {self.checkpoint.folder}"
            )
        return lines


def require_run_dir(run_dir: str | None) -> None:
    folder = Path(run_dir).absolute() if run_dir else None
    if folder is not None and history.is_checkpoint(folder):
        raise UserError(f"run_dir: {folder} is a checkpoint. Give it as checkpoint.resume_from.")
    require_usable(run_dir, has_checkpoints=bool(folder and history.saved_steps(folder)))


def find_start(job: Job, corpus: Corpus, check: Check) -> Start:
    """Changes nothing on disk."""
    config, wish = job.config, job.config.checkpoint
    start = Start(Position(skips=config.data.skip_steps))
    own = history.saved_steps(Path(config.run_dir).absolute()) if config.run_dir else {}
    if own:
        found = _own_newest(list(own.values()), check)
        start.damaged = list(found.passed_over)
    elif path := wish.resume_from or wish.init_from:
        start.origin = "checkpoint.resume_from" if wish.resume_from else "checkpoint.init_from"
        found = history.newest_good(history.candidates(start.origin, path), check)
    else:
        return start
    start.checkpoint, start.warnings = found.checkpoint, found.warnings()
    changes = Changes(found.checkpoint.state.config, job.resolved_config())
    if start.origin == "checkpoint.resume_from":
        _require_same_source(found.checkpoint, changes)
    elif own and changes.of(*ORIGINS):  # that is the cause of whatever else differs
        _require_same_run(job, changes.of_fixed_keys())
    if start.state is not None:
        _require_same_tokenizer(corpus, found.checkpoint)
    _require_same_shape(job, start.origin, found.checkpoint, changes)
    if (state := start.state) is None:
        start.warnings += _listed("the model differs from the checkpoint's", changes.of_model())
        return start
    if not own and state.step >= job.steps:
        raise UserError(
            f"checkpoint.resume_from is at step {state.step}, and the run ends at step "
            f"{job.steps}. Raise train.steps, or use checkpoint.init_from to start at step 1."
        )
    start.position, unread = _position(job, corpus, state, changes)
    if own:
        _require_same_run(job, changes.of_fixed_keys() + _replaced_data(corpus, state, unread))
    _require_skips_ahead(job, state, changes)
    start.changes = _consequences(job, changes, start.position, unread)
    start.warnings += _listed(
        "these changes since the checkpoint change what is learnt", start.changes
    )
    if settings := config.model.moe.layout_dependent_settings():
        heading = f"with {' and '.join(settings)}, another layout changes what is learnt"
        start.warnings += _listed(heading, changes.of_batch_cut())
    return start


def _require_same_run(job: Job, differences: list[str]) -> None:
    if differences:
        folder = job.config.run_dir
        (lines,) = _listed(f"{folder} holds a run with other settings", differences)
        drop = "checkpoint.init_from=null " if job.config.checkpoint.init_from else ""
        raise UserError(
            f"{lines}\nGo back to what it had, or choose another run_dir. To branch from this "
            f"run there, add {drop}checkpoint.resume_from={shlex.quote(str(folder))}"
        )


def _require_same_source(checkpoint: Checkpoint, changes: Changes) -> None:
    if lines := changes.of("model.path", "model.revision"):
        raise UserError(
            f"checkpoint.resume_from goes on with the weights of {checkpoint.folder}, and would "
            f"not load another model's ({lines[0]}). Drop one of the two."
        )


def _replaced_data(corpus: Corpus, state: RunState, unread: list[str]) -> list[str]:
    """A mixture may gain sources. One that keeps its name must keep its tokens."""
    files = listed(corpus.passed_over[:3])
    hint = f". If it has trained on {files}, rename those: they count as held out" if files else ""
    return [
        f"{corpus.train.sources[name].tokens.source} is not the data that the run has read{hint}"
        for name in unread
        if name == ONLY or DATA_SOURCE + name in state.data
    ]


def _require_skips_ahead(job: Job, state: RunState, changes: Changes) -> None:
    applied = {first for first, _ in changes.saved["data.skip_steps"]}
    for first, last in job.config.data.skip_steps:
        if first <= state.step and first not in applied:
            raise UserError(
                f"data.skip_steps: steps {first} to {min(last, state.step)} are learnt already. To "
                "skip them, branch from an earlier checkpoint with checkpoint.resume_from."
            )


def _own_newest(paths: list[Path], check: Check) -> history.Found:
    try:
        return history.newest_good(paths, check)
    except Damaged as error:
        raise UserError(
            f"{error}\nNo good checkpoint is left. Restore one from a copy, or move "
            f"{paths[0].parent} away to start again from step 1."
        ) from None


def _require_same_shape(job: Job, origin: Origin, checkpoint: Checkpoint, changes: Changes) -> None:
    model = job.config.model
    if origin == "checkpoint.init_from" and model.upcycle and is_dense(checkpoint):
        model = dense_form(model)
    if origin == "checkpoint.init_from":  # its vocabulary may grow
        model = before_growth(model, checkpoint.state.config["model"]["vocab_size"])
    ours, theirs = (
        {name: shape for name, shape in shapes.items() if not name.endswith(ROUTER_BIAS)}
        for shapes in (shapes_of(skeleton(model)), checkpoint.model_shapes)
    )
    if ours != theirs:
        other = "choose another run_dir" if origin == "run_dir" else f"change {origin}"
        heading = f"The model's shape differs from that of {checkpoint.folder}"
        lines = _listed(heading, changes.of_shape()) or [f"{heading}."]
        if origin == "checkpoint.init_from" and model.moe_layers and is_dense(checkpoint):
            other = "add model.upcycle=true to give a dense model experts"
        raise UserError(f"{lines[0]}\nGo back to the values on the left, or {other}.")


def _listed(heading: str, lines: list[str]) -> list[str]:
    return ["\n  ".join([f"{heading}:", *lines])] if lines else []


def _require_same_tokenizer(corpus: Corpus, checkpoint: Checkpoint) -> None:
    saved, ours = checkpoint.state.tokenizer, corpus.tokenizer_fingerprint
    if ours is not None and saved.get("fingerprint") not in (None, ours):
        raise UserError(
            f"{checkpoint.folder} was trained with the tokenizer {saved['name']}, and this data "
            f"is made with {corpus.tokenizer}, whose ids differ. Use data made with the first."
        )


def _position(
    job: Job, corpus: Corpus, state: RunState, changes: Changes
) -> tuple[Position, list[str]]:
    """Also the sources that the checkpoint has not read. Data is known by its tokens."""
    before, now = changes.saved["train.seq_length"], job.config.train.seq_length
    counts = {key: -(-one.samples * before // now) for key, one in state.data.items()}
    samples, saved = counts[TRAINING_DATA], {k: one.fingerprint for k, one in state.data.items()}
    if len(saved) > 1:  # else it stands for the one source too
        del saved[TRAINING_DATA]
    former = {
        known: counts[key] for key, known in sorted(saved.items(), key=lambda p: counts[p[0]])
    }
    leads, unread, ours = {}, [], set()
    for name, dealt in corpus.train.counts(samples).items():
        tokens = corpus.train.sources[name].tokens
        ours.add(known := tokens.fingerprint)
        if known not in former or _is_rewritten(tokens, state):
            unread.append(name)
            leads[name] = -dealt
            continue
        same_name = saved.get(DATA_SOURCE + name) == known  # two sources may hold the same
        leads[name] = (counts[DATA_SOURCE + name] if same_name else former[known]) - dealt
    former = {known: count for known, count in former.items() if known not in ours}
    skips = skips_ahead(job.config.data.skip_steps, state.step, changes.saved["data.skip_steps"])
    position = Position(state.step, samples, skips, leads, former)
    if len(unread) < len(leads):
        unseen = min(state.unseen_fraction, changes.saved["data.eval_fraction"])
        position = replace(position, unseen_fraction=unseen)
    return position, unread


def _is_rewritten(tokens: Tokens, state: RunState) -> bool:
    """Return whether ids have changed between the places that the fingerprint probes."""
    if (ours := tokens.checksum) is None:
        return False
    saved = (one.checksum for one in state.data.values() if one.fingerprint == tokens.fingerprint)
    comparable = {one for one in saved if one and one.partition(":")[0] == ours.partition(":")[0]}
    return bool(comparable) and ours not in comparable


def _consequences(job: Job, changes: Changes, position: Position, unread: list[str]) -> list[str]:
    config, saved = job.config, changes.saved
    learnt = changes.of_learning()
    for name in unread:
        what = "the data" if name == ONLY else f"data.sources.{name}"
        learnt.append(f"{what} is not what the checkpoint read, so it is read from its start")
    if saved["optimizer.kind"] != config.optimizer.kind:
        learnt.append("the optimizer's state starts anew")
    if changes.of("seed", "data.shuffle", "data.eval_fraction", "train.seq_length"):
        learnt.append("the samples have another order, so this epoch repeats some and omits others")
    if changes.of("data.eval_fraction") and position.unseen_fraction < config.data.eval_fraction:
        unseen = position.unseen_fraction
        learnt.append(f"only the last {unseen:g} of the data is evaluated: the rest is not unseen")
    return learnt


def agree_on_start(job: Job, corpus: Corpus) -> Start:
    """A collective. Rank 0 decides, and all ranks share the reading that the checksums need."""
    if dist.get_rank() == 0:
        start = find_start(job, corpus, lambda one: _check_together(from_first_rank(one)))
        return from_first_rank(start)
    told: Any
    while isinstance(told := from_first_rank(None), Checkpoint):
        with contextlib.suppress(Damaged):
            _check_together(told)
    return told


def _check_together(checkpoint: Checkpoint) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if not checkpoint.folder.is_dir():  # which says nothing against the checkpoint
        raise UserError(f"Rank {rank} cannot see {checkpoint.folder}. All nodes must share it.")
    faults: list[Any] = [None] * ranks
    dist.all_gather_object(faults, checkpoint.faults(checkpoint.tensor_files[rank::ranks]))
    require_whole(checkpoint.folder, [fault for some in faults for fault in some])
