"""What each rank does in `meshmoe train`.

`train_rank` joins the process group, opens the data, builds the model and restores a checkpoint.
`_train` then takes the steps that `engine/loop.py` yields, and between them evaluates, logs,
profiles and saves. Every rank runs the same code, but only rank 0 has a `RunLog` and logs.
"""

import contextlib
import logging
import math
import secrets
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from meshmoe._logging import ON_STDOUT
from meshmoe.launch import stop
from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.launch.rank import Rank
from meshmoe.trainer.checkpoint.format import TEACHER, RunState, to_json
from meshmoe.trainer.checkpoint.reading import read_teacher
from meshmoe.trainer.checkpoint.saver import Saver
from meshmoe.trainer.checks.selection import choose_kernels, try_kernels
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus, split_corpus
from meshmoe.trainer.data.sources import open_sources
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.engine.loop import AFTER_DIVERGING, Run, StepResult, train
from meshmoe.trainer.engine.memory import free_host_memory
from meshmoe.trainer.engine.out_of_memory import explaining_out_of_memory
from meshmoe.trainer.engine.vote import FAULT, StopVote
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.jsonl import ANSWERS
from meshmoe.trainer.metrics.log import RunLog
from meshmoe.trainer.metrics.profile import Profiler
from meshmoe.trainer.metrics.summary import part_ranks
from meshmoe.trainer.parallel.world import (
    WATCHED_TIMEOUT,
    broadcast_object,
    init_distributed,
    make_watchdog,
    new_gloo_group,
)
from meshmoe.trainer.pretrained.initial import InitialWeights, initial_weights
from meshmoe.trainer.pretrained.pinned import hash_on_all_ranks
from meshmoe.trainer.pretrained.teacher import pin_teacher
from meshmoe.trainer.run.answers import Answerer
from meshmoe.trainer.run.callbacks import Callbacks
from meshmoe.trainer.run.opening import claim_folder, folder_of, log_summary, open_log, tidy_folder
from meshmoe.trainer.run.resume import Start, agree_on_start
from meshmoe.trainer.run.sample_text import sample_text
from meshmoe.trainer.run.state import capture_state, restore, slices_to_save

logger = logging.getLogger(__name__)

_MIN_STARTUP_TIMEOUT = 15.0  # seconds: ranks reach their first step at different times
_MAX_STAGING_FRACTION = 0.5  # of the free host memory, for the copies that background saves write


class RunResult(NamedTuple):
    """How a run ended."""

    loss: float | None  # the last step's evaluation loss, or else its training loss
    stop_signal: int = 0
    unfinished_at: int | None = None  # the step that was saved, if the run is to be continued
    signalled: bool = False  # this rank got the signal itself, and did not just hear of it


def train_rank(job: Job, rank: Rank) -> RunResult:
    """Run one rank of a job, until its last step or a request to stop."""
    if job.device_type == "cpu":
        keep_freed_memory()
    timeout = job.config.parallel.timeout_seconds
    has_parent = rank.address is not None  # which then answers Ctrl-C for all ranks
    with (
        stop.listening(show_hint=rank.index == 0 and not has_parent) as request,
        contextlib.ExitStack() as stack,
    ):
        trials = try_kernels(job, rank)
        device = stack.enter_context(init_distributed(rank, job.device_type, timeout))
        job = choose_kernels(job, trials)
        with make_watchdog(rank, max(timeout, _MIN_STARTUP_TIMEOUT)):
            vote = StopVote(request, new_gloo_group(WATCHED_TIMEOUT))
            save_group = new_gloo_group(WATCHED_TIMEOUT)
            has_lock, mirror = False, None
            if rank.index == 0:
                job, has_lock, mirror = claim_folder(job, stack)
            job = broadcast_object(job)  # nodes may have resolved an `auto` differently

            sources = open_sources(job.config)
            corpus = split_corpus(job.config, sources)
            _require_same_data(corpus, rank)
            start = agree_on_start(job, corpus)
            if start.state is not None and start.state.step >= job.steps:
                return _already_finished(job, start, rank)
            # A branch evaluates only on data that its parent runs held out too.
            if (unseen := start.position.unseen_fraction) < job.config.data.eval_fraction:
                corpus = split_corpus(job.config, sources, unseen)

            stack.enter_context(explaining_out_of_memory(job, device))
            run, weights = start_run(job, device, corpus, start)

            log = None
            if rank.index == 0:
                warnings = tidy_folder(folder_of(run), start, has_lock)
                log = stack.enter_context(open_log(run, start, mirror))
                log_summary(run, start, weights.notes, warnings)
        with make_watchdog(rank, timeout):
            result = _train(run, rank, vote, save_group, log, weights.files, start.state)
    stop_signal = result.stop_signal or request.number
    return result._replace(stop_signal=stop_signal, signalled=bool(request.number))


def start_run(
    job: Job, device: torch.device, corpus: Corpus, start: Start
) -> tuple[Run, InitialWeights]:
    """Build this rank's run, and load what it starts from. This is a collective."""
    checkpoint, hasher = start.checkpoint, hash_on_all_ranks
    weights = initial_weights(
        job.config, checkpoint, resumes=start.state is not None, hasher=hasher
    )
    if job.teacher is not None:
        earlier = read_teacher(checkpoint.folder if checkpoint else None)
        scores_with_it = not job.trains and earlier is not None and earlier.path == job.teacher.path
        resumed = checkpoint if start.origin == "run_dir" or scores_with_it else None
        weights.files[TEACHER] = to_json(pin_teacher(job.teacher, resumed, hasher))
    run = build(job, device, corpus, weights, WATCHED_TIMEOUT, hasher)
    run = replace(run, start=start.position, stop_tokens=_stop_tokens(corpus, start))
    if checkpoint is not None and weights.restores:
        restore(run, checkpoint, start.state)
    return run, weights


def _require_same_data(corpus: Corpus, rank: Rank) -> None:
    """Refuse data that differs between ranks.

    This also caches each fingerprint and checksum, so that a save never reads a damaged file.
    """
    sets = [samples.tokens for samples in corpus.all_samples()]
    marks = [(len(tokens), tokens.fingerprint, tokens.checksum) for tokens in sets]
    for tokens, local, first in zip(sets, marks, broadcast_object(marks), strict=True):
        if local != first:
            raise UserError(
                f"{tokens.source} gives rank {rank.index} {local[0]:,} tokens and rank 0 "
                f"{first[0]:,}, and they differ. Every node needs the same data."
            )


def _already_finished(job: Job, start: Start, rank: Rank) -> RunResult:
    """End as the earlier attempt did, for a run whose checkpoint is at or past its last step."""
    assert start.state is not None
    state = start.state
    if state.diverged or state.loss is None:
        raise _diverged(state.step)
    if rank.index == 0:
        for warning in start.warnings:
            logger.warning(warning, extra=ON_STDOUT)
        done = f"The run in {job.config.run_dir} is finished, at step {state.step}."
        logger.info(f"{done} To go on, raise train.steps above that.")
    return RunResult(state.loss if state.eval_loss is None else state.eval_loss)


def _diverged(step: int) -> UserError:
    return UserError(
        f"The run ended at step {step} with a loss or a gradient that is not finite. "
        + AFTER_DIVERGING
    )


def _stop_tokens(corpus: Corpus, start: Start) -> frozenset[int]:
    """Return the tokens that end generation: the checkpoint's, and those that this data teaches."""
    earlier = start.checkpoint.state.tokenizer.get("stop_tokens", []) if start.checkpoint else []
    taught = (samples.tokens.stop_tokens() for samples in corpus.train.sources.values())
    return frozenset(earlier).union(*taught)


def _train(
    run: Run,
    rank: Rank,
    vote: StopVote,
    save_group: dist.ProcessGroup,
    log: RunLog | None,
    model_files: dict[str, bytes],
    state: RunState | None,
) -> RunResult:
    """Take the steps after `state`. `model_files`, such as a tokenizer, go into each checkpoint."""
    job, folder, model = run.job, folder_of(run), run.stepper.model
    say = log.screen.say if log else lambda text: None
    device, trace = model.meshes.device, folder / "profile" / f"rank-{rank.index}.json"
    token, to_save = broadcast_object(secrets.token_hex(6)), slices_to_save(run)
    config = job.config.checkpoint
    mirror = log.mirror if log else None
    saver = Saver(config, folder, token, to_save, save_group, device, say, model_files, mirror)
    encoder = model.vision and model.vision.local
    modules = [*([encoder.module] if encoder else []), *model.modules()]
    profiler = Profiler(job.config.profile, modules, device, trace, job.stages.overlaps)

    answer = Answerer(run, model_files) if job.config.eval.prompts else None
    callbacks = Callbacks(job, rank, vote, saver, state)
    if run.start.step == 0 and (first := _evaluate_if_due(run, 0, answer)):
        first |= callbacks.on_evaluation(0, first)
        if log is not None:
            log.start(first)

    started = time.monotonic()
    with saver, contextlib.closing(profiler), contextlib.closing(train(run, vote)) as results:
        profiler.after(run.start.step)
        for result in results:
            stop.current().agreed = bool(result.stop_signal)
            is_faulty = result.stop_signal == FAULT
            losses = {} if is_faulty else _evaluate_if_due(run, result.step, answer)
            added = callbacks.on_step(result, _step_metrics(run, result))
            added |= callbacks.on_evaluation(result.step, losses)
            result = callbacks.with_stop(result)
            if log is not None:
                _log_step(log, run, result, losses, added)
                vote.report(log.check_folder())
            if report := profiler.after(result.step):
                say(report)
            if result.step == run.start.step + 1 and _saves_in_background(run, saver, rank):
                saver.allocate_staging_buffers()  # now that a step has taken what it needs
            if (result.stops or job.saves_at(result.step)) and not result.fatal:
                _save(saver, run, result, losses.get("eval_loss"), log, callbacks)
            saver.poll()
            if result.stops and not result.fatal:
                break
    seconds, loss = time.monotonic() - started, result.outcome.totals.loss
    callbacks.on_end()

    if log is not None:
        log.screen.end_progress()
        vote.report(log.check_folder())
    if fault := vote.first_fault():
        raise UserError(f"{fault}\nStep {result.step} is saved in {folder}, to go on from.")
    final_loss = losses.get("eval_loss", loss)
    is_interrupted = result.step < job.steps and not result.stop_reason
    if not is_interrupted and (result.diverged or not math.isfinite(final_loss)):
        raise _diverged(result.step)
    if result.step < job.steps:
        cause = f" by {result.stop_reason}" if result.stop_reason else ""
        say(f"\nstopped  after step {result.step}{cause}. To go on, run the same command with")
        say(f"         run_dir={folder}")
        return RunResult(final_loss, result.stop_signal, result.step if is_interrupted else None)
    if not result.stop_signal and (sample := sample_text(run, seconds, model_files)):  # collective
        say(f"\nsample   {sample}\n")
    for line in log.parts.lines(part_ranks(job.layout, job.config.vision_plan)) if log else []:
        say(line)
    say(f"done     {job.steps - run.start.step} steps in {seconds:.0f} s, loss {loss:.4f}")
    say(f"folder   {folder}")
    return RunResult(final_loss, result.stop_signal)


def _evaluate_if_due(run: Run, step: int, answer: Answerer | None) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    if run.job.evaluates_at(step) and run.corpus.evaluation:
        metrics |= evaluate(run.stepper, run.loader, run.corpus, run.job.config.eval.batches)
    if run.job.evaluates_at(step) and answer is not None:
        metrics[ANSWERS] = answer()
    return metrics


def _step_metrics(run: Run, result: StepResult) -> dict[str, Any]:
    outcome = result.outcome
    metrics: dict[str, Any] = {"grad_norm": outcome.grad_norm, "lr": result.lr}
    if run.job.config.train.batch_size_ramp:
        metrics["global_batch_size"] = run.batch_size(result.step)
    if run.job.scales_loss:
        metrics["loss_scale"] = outcome.loss_scale
    if outcome.skipped:
        metrics["skipped"] = True
    return metrics


def _log_step(
    log: RunLog, run: Run, result: StepResult, losses: dict[str, Any], added: dict[str, float]
) -> None:
    outcome, metrics = result.outcome, _step_metrics(run, result) | losses | added
    if outcome.skipped:
        if outcome.overflowed:
            cause = f"fp16 gradients overflowed, and the loss scale is now {outcome.loss_scale:g}"
        else:
            loss, norm = outcome.totals.loss, outcome.grad_norm
            cause = f"the loss is {loss:.4g} and the gradient norm {norm:.4g}"
        warning = f"step {result.step} skipped its update on every rank: {cause}"
        logger.warning(warning, extra=ON_STDOUT)
    keep = outcome.skipped or bool(losses or result.stop_reason)
    log.step(result.step, outcome.totals, result.seconds, metrics, keep=keep, parts=outcome.parts)


def _saves_in_background(run: Run, saver: Saver, rank: Rank) -> bool:
    """Return whether to stage checkpoints in host memory, and write them while training goes on."""
    config = run.job.config.checkpoint
    intervals = [steps for steps in (config.every, config.keep_every) if steps]
    next_saves = [(run.start.step // steps + 1) * steps for steps in intervals]
    if not any(step < run.job.steps for step in next_saves):
        return False  # the last save has no training to overlap with
    if config.background != "auto":
        return bool(config.background)
    return saver.staging_bytes * rank.local_size <= _MAX_STAGING_FRACTION * free_host_memory()


def _save(
    saver: Saver,
    run: Run,
    result: StepResult,
    eval_loss: float | None,
    log: RunLog | None,
    callbacks: Callbacks,
) -> None:
    tokens, wandb_id = 0, ""  # only rank 0 knows them, and only it writes the state
    if log is not None:
        log.flush_to_disk()
        tokens, wandb_id = log.tokens, log.wandb_id
    state = capture_state(run, result, eval_loss, tokens, wandb_id)
    state = replace(state, callbacks=callbacks.states())
    last = result.stops or result.step == run.job.steps
    # A run whose loss is not finite may be beyond recovery, so its checkpoints must not push out
    # the earlier ones.
    saver.save(state, last=last, prune=not state.diverged)
    callbacks.report_save()
