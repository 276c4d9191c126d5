"""What each rank does for `meshmoe train`. Rank 0 alone logs and prints."""

import contextlib
import math
import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from meshmoe.launch import stop
from meshmoe.launch.allocator import keep_freed_memory
from meshmoe.launch.rank import Rank
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.saver import Saver
from meshmoe.trainer.checks.selection import choose_kernels
from meshmoe.trainer.checks.trials import try_kernels
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus, split_corpus
from meshmoe.trainer.data.sources import open_sources
from meshmoe.trainer.data.summary import data_notes, describe_data
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.engine.loop import AFTER_DIVERGING, Run, StepResult, train
from meshmoe.trainer.engine.memory import explained_out_of_memory, free_host_memory
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.metrics.log import RunLog
from meshmoe.trainer.metrics.profile import Profiler
from meshmoe.trainer.metrics.summary import describe_run, notes
from meshmoe.trainer.parallel.world import (
    WATCHED_TIMEOUT,
    from_first_rank,
    host_group,
    joined,
    watchdog,
)
from meshmoe.trainer.pretrained.start import first_weights
from meshmoe.trainer.run.resume import Start, agree_on_start, require_run_dir
from meshmoe.trainer.run.sample_text import sample_text
from meshmoe.trainer.run.state import describe_state, pieces_to_write, restore
from meshmoe.trainer.run.vote import FAULT, StopVote

_LEAST_PATIENCE_AT_START = 15.0  # seconds: ranks reach their first step at different times
_MOST_STAGED = 0.5  # of the free host memory, for the copies that background saves write


class Ending(NamedTuple):
    loss: float | None  # the last evaluation's if it was of the last step, else that step's
    stop_signal: int = 0
    unfinished_at: int | None = None  # the step that was saved, if the run has more


def train_rank(job: Job, rank: Rank) -> Ending:
    if job.device_type == "cpu":
        keep_freed_memory()
    timeout = job.config.parallel.timeout_seconds
    with (
        stop.listening(speak=rank.index == 0 and rank.address is None) as request,
        contextlib.ExitStack() as stack,
    ):
        trials = try_kernels(job, rank)
        device = stack.enter_context(joined(rank, job.device_type, timeout))
        job = choose_kernels(job, trials)
        with watchdog(rank, max(timeout, _LEAST_PATIENCE_AT_START)):
            vote = StopVote(request, host_group(WATCHED_TIMEOUT))
            save_group = host_group(WATCHED_TIMEOUT)
            # Nodes may differ in what `auto` means on them; the first one decides.
            job, locked = from_first_rank(
                _take_folder(job, stack) if rank.index == 0 else (job, False)
            )
            corpus = split_corpus(job.config, sources := open_sources(job.config))
            _require_same_data(corpus, rank)
            start = agree_on_start(job, corpus)
            if start.state is not None and start.state.step >= job.steps:
                return _finished(job, start, rank)
            if (unseen := start.position.unseen_fraction) < job.config.data.eval_fraction:
                corpus = split_corpus(job.config, sources, unseen)
            stack.enter_context(explained_out_of_memory(job, device))
            first = first_weights(job.config, start.checkpoint, resumes=start.state is not None)
            run = build(job, device, corpus, first, WATCHED_TIMEOUT)
            run = replace(run, start=start.position, stop_tokens=_stop_tokens(corpus, start))
            if start.checkpoint is not None and first.source is None:
                restore(run, start.checkpoint, start.state)
            log = None
            if rank.index == 0:
                log = stack.enter_context(_open_log(run, start, locked, first.notes))
        with watchdog(rank, timeout):
            ending = _train(run, rank, vote, save_group, log, first.files)
    return ending._replace(stop_signal=ending.stop_signal or request.number)


def _take_folder(job: Job, stack: contextlib.ExitStack) -> tuple[Job, bool]:
    """The job with its folder filled in, and whether that could be locked."""
    require_run_dir(job.config.run_dir)
    folder = run_folder.create(job.config.run_dir)
    return job.in_folder(str(folder)), stack.enter_context(run_folder.locked(folder))


def _stop_tokens(corpus: Corpus, start: Start) -> frozenset[int]:
    earlier = start.checkpoint.state.tokenizer.get("stop_tokens", []) if start.checkpoint else []
    taught = (samples.tokens.stop_tokens() for samples in corpus.train.sources.values())
    return frozenset(earlier).union(*taught)


def _diverged(step: int) -> UserError:
    return UserError(
        f"The run ended at step {step} with a loss or a gradient that is not finite. "
        + AFTER_DIVERGING
    )


def _finished(job: Job, start: Start, rank: Rank) -> Ending:
    assert start.state is not None
    state = start.state
    if state.diverged or state.loss is None:
        raise _diverged(state.step)
    if rank.index == 0:
        done = f"The run in {job.config.run_dir} is finished, at step {state.step}."
        lines = [f"warning: {warning}" for warning in start.warnings]
        print(*lines, f"{done} To go on, raise train.steps above that.", sep="\n", flush=True)
    return Ending(state.loss if state.eval_loss is None else state.eval_loss)


def _open_log(run: Run, start: Start, locked: bool, of_weights: list[str]) -> RunLog:
    job, model, state = run.job, run.stepper.model, start.state
    folder, lines = _folder(run), start.lines()
    with run_folder.writing_to(folder):
        history.clear_unfinished(folder)
        lines += (f"warning: moved aside as {history.set_aside(path)}" for path in start.damaged)
    if not locked:
        lines.append("warning: this file system has no locks, so a second run here is not refused")
    own = start.origin == "run_dir"
    log = RunLog(
        job,
        folder,
        run.start.step,
        state.tokens if state else 0,
        state.wandb_id if state and own else None,
    )
    remarks = [*of_weights, *notes(job)]
    if start.checkpoint is None and (path := job.config.model.path):
        at = f", at commit {commit}" if (commit := job.config.model.revision) else ""
        lines.insert(0, f"starts   with the weights of {path}{at}")
    for key in ("resume_from", "init_from"):
        if own and getattr(job.config.checkpoint, key):
            remarks.append(f"checkpoint.{key} is passed over: the run has checkpoints of its own")
    data = describe_data(job, run.corpus, run.start)
    summary = describe_run(job, model.whole.count_parameters(), model.selection.by_key(), data)
    remarks += data_notes(job, run.corpus)
    remarks = [f"note     {remark}" for remark in remarks]
    log.screen.say("\n".join([summary, *remarks, f"folder   {folder}", *lines, ""]))
    return log


def _folder(run: Run) -> Path:
    assert run.job.config.run_dir is not None
    return Path(run.job.config.run_dir)


def _train(
    run: Run,
    rank: Rank,
    vote: StopVote,
    save_group: dist.ProcessGroup,
    log: RunLog | None,
    carried: dict[str, bytes],
) -> Ending:
    job, folder, model = run.job, _folder(run), run.stepper.model
    say = log.screen.say if log else lambda text: None
    device, trace = model.meshes.device, folder / "profile" / f"rank-{rank.index}.json"
    token, pieces = from_first_rank(secrets.token_hex(6)), pieces_to_write(run)
    saver = Saver(job.config.checkpoint, folder, token, pieces, save_group, device, say, carried)
    modules = [stage.module for stage in model.stages]
    profiler = Profiler(job.config.profile, modules, device, trace)
    started = time.monotonic()
    with saver, contextlib.closing(profiler):
        profiler.after(run.start.step)
        for result in train(run, vote):
            stop.current().agreed = bool(result.stop_signal)
            losses = {} if result.stop_signal == FAULT else _evaluate_if_due(run, result.step)
            if log is not None:
                _log_step(log, run, result, losses)
                vote.report(log.check_folder())
            if report := profiler.after(result.step):
                say(report)
            if result.step == run.start.step + 1 and _saves_in_background(run, saver, rank):
                saver.make_room_for_copies()  # only now that a step has taken what it needs
            if (result.stop_signal or job.saves_at(result.step)) and not result.fatal:
                _save(saver, run, result, losses.get("eval_loss"), log)
            saver.poll()
    seconds, loss = time.monotonic() - started, result.outcome.totals.loss
    if log is not None:
        log.screen.end_progress()
        vote.report(log.check_folder())
    if fault := vote.first_fault():
        raise UserError(f"{fault}\nStep {result.step} is saved in {folder}, to go on from.")
    final = losses.get("eval_loss", loss)
    if result.step == job.steps and (result.diverged or not math.isfinite(final)):
        raise _diverged(result.step)
    unfinished_at = result.step if result.step < job.steps else None
    if unfinished_at:
        say(f"\nstopped  after step {result.step}. To go on, run the same command with")
        say(f"         run_dir={folder}")
    else:
        if not result.stop_signal:
            sample = sample_text(run, seconds, carried)  # a collective
            say(f"\nsample   {sample}\n")
        say(f"done     {job.steps - run.start.step} steps in {seconds:.0f} s, loss {loss:.4f}")
        say(f"folder   {folder}")
    return Ending(final, result.stop_signal, unfinished_at)


def _saves_in_background(run: Run, saver: Saver, rank: Rank) -> bool:
    config = run.job.config.checkpoint
    every = [steps for steps in (config.every, config.keep_every) if steps]
    if not any((run.start.step // steps + 1) * steps < run.job.steps for steps in every):
        return False
    if config.background != "auto":
        return bool(config.background)
    return saver.bytes_of_copies * rank.local_size <= _MOST_STAGED * free_host_memory()


def _save(
    saver: Saver, run: Run, result: StepResult, eval_loss: float | None, log: RunLog | None
) -> None:
    if log is not None:
        log.flush_to_disk()
    state = describe_state(
        run, result, eval_loss, *((log.tokens, log.wandb_id) if log else (0, ""))
    )
    # A run whose loss is not finite may be past saving, and must not push out the checkpoints
    # from before that.
    last = bool(result.stop_signal) or result.step == run.job.steps
    saver.save(state, last=last, prune=not state.diverged)


def _require_same_data(corpus: Corpus, rank: Rank) -> None:
    """Refuse data that differs between ranks.

    This also caches each fingerprint and checksum, so that a save never reads a damaged file.
    """
    sets = [samples.tokens for samples in corpus.all_samples()]
    marks = [(len(tokens), tokens.fingerprint, tokens.checksum) for tokens in sets]
    for tokens, own, first in zip(sets, marks, from_first_rank(marks), strict=True):
        if own != first:
            raise UserError(
                f"{tokens.source} gives rank {rank.index} {own[0]:,} tokens and rank 0 "
                f"{first[0]:,}, and they differ. Every node needs the same data."
            )


def _evaluate_if_due(run: Run, step: int) -> dict[str, float]:
    if not (run.job.evaluates_at(step) and run.corpus.evaluation):
        return {}
    return evaluate(run.stepper.model, run.loader, run.corpus, run.job.config.eval.batches)


def _log_step(log: RunLog, run: Run, result: StepResult, losses: dict[str, float]) -> None:
    outcome, scale = result.outcome, result.outcome.loss_scale
    more: dict[str, float] = {"grad_norm": outcome.grad_norm, "lr": result.lr, **losses}
    if run.job.scales_loss:
        more["loss_scale"] = scale
    if outcome.skipped:
        more["skipped"] = True
        cause = (
            f"the loss is {outcome.totals.loss:.4g} and the gradient norm {outcome.grad_norm:.4g}"
        )
        if outcome.overflowed:
            cause = f"fp16 gradients overflowed, and the loss scale is now {scale:g}"
        log.screen.say(f"warning: step {result.step} skipped its update on every rank: {cause}")
    log.step(
        result.step, outcome.totals, result.seconds, more, keep=outcome.skipped or bool(losses)
    )
