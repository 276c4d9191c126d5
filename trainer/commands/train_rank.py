"""What each rank does for `meshmoe train`. Rank 0 alone writes and prints."""

import contextlib
import re
import time
from pathlib import Path

from launch.allocator import keep_freed_memory
from launch.rank import Rank
from trainer.build import build
from trainer.config.job import Job
from trainer.data.corpus import BYTE_VOCABULARY, HELD_OUT
from trainer.errors import UserError
from trainer.evaluate import evaluate
from trainer.loop import Run, StepResult, train
from trainer.memory import explained_out_of_memory
from trainer.metrics import folder as run_folder
from trainer.metrics.log import RunLog
from trainer.metrics.profile import Profiler
from trainer.metrics.summary import describe_run, notes
from trainer.parallel.world import from_first_rank, joined
from trainer.sample import continue_tokens

_PROMPT_SEARCH, _PROMPT_TOKENS, _SAMPLE_TOKENS = 8192, 24, 160


def train_rank(job: Job, rank: Rank) -> float | None:
    config = job.config
    if job.device_type == "cpu":
        keep_freed_memory()
    with (
        joined(rank, job.device_type, config.parallel.timeout_seconds) as device,
        contextlib.ExitStack() as stack,
    ):
        # Nodes may differ in what `auto` means on them; the first one decides.
        job = from_first_rank(job)
        stack.enter_context(explained_out_of_memory(job, device))
        run = build(job, device)
        _require_same_data(run, rank)
        log, folder = None, Path()
        if rank.index == 0:
            run_folder.require_free(config.run_dir)
            folder = run_folder.create(config.run_dir)
            log = stack.enter_context(RunLog(job, folder))
            log.screen.say(_summary(run, folder))

        trace = from_first_rank(folder) / "profile" / f"rank-{rank.index}.json"
        profiler = Profiler(config.profile, run.stepper.model.module, device, trace)
        stack.callback(profiler.stop)
        profiler.after(0)
        started = time.monotonic()
        for result in train(run):
            losses = _evaluate_if_due(run, result.step)
            if log is not None:
                _log_step(log, run, result, losses)
            if (report := profiler.after(result.step)) and log is not None:
                log.screen.say(report)
        seconds = time.monotonic() - started
        sample = _sample(run)
        if log is None:
            return None
        log.screen.end_progress()
        final = log.last_row
        log.screen.say(f"\nsample   {sample}\n")
        log.screen.say(f"done     {job.steps} steps in {seconds:.0f} s, loss {final['loss']:.4f}")
        log.screen.say(f"folder   {folder}")
        return final.get("eval_loss", final["loss"])


def _require_same_data(run: Run, rank: Rank) -> None:
    sets = [run.corpus.train, *run.corpus.evaluation.values()]
    sizes = [len(samples.tokens) for samples in sets]
    for samples, own, first in zip(sets, sizes, from_first_rank(sizes), strict=True):
        if own != first:
            raise UserError(
                f"{samples.source} gives rank {rank.index} {own:,} tokens and rank 0 {first:,}. "
                "Every node needs the same data."
            )


def _summary(run: Run, folder: Path) -> str:
    model = run.stepper.model
    parameters, samples = model.module.count_parameters(), len(run.corpus.train)
    lines = [describe_run(run.job, parameters, model.selection.by_key(), samples)]
    lines += (
        f"note     {note}" for note in notes(run.job, can_evaluate=bool(run.corpus.evaluation))
    )
    return "\n".join([*lines, f"folder   {folder}", ""])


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


def _sample(run: Run) -> str:
    """A prompt from the data in brackets, and the model's continuation."""
    config, corpus = run.job.config, run.corpus
    ids = corpus.evaluation.get(HELD_OUT, corpus.train).tokens[:_PROMPT_SEARCH].tolist()
    text = config.data.tokenizer == "bytes"
    # Text starts at a line that begins with a letter, if one is near.
    line = re.search(rb"\n(?=[A-Za-z])", bytes(min(n, 255) for n in ids)) if text else None
    prompt = ids[line.end() if line else 0 :][:_PROMPT_TOKENS]
    tokens = continue_tokens(
        run.stepper.model,
        prompt,
        count=_SAMPLE_TOKENS if text else _PROMPT_TOKENS,
        window=min(config.train.seq_length, 64),
        vocabulary=BYTE_VOCABULARY if text else run.loader.vocabulary,
        seed=config.seed,
    )
    if not text:
        return f"[{' '.join(map(str, prompt))}] {' '.join(map(str, tokens))}"
    return f"[{_printable(prompt)}]{_printable(tokens)}".replace("\n", "\n" + " " * 9)


def _printable(tokens: list[int]) -> str:
    """A young model writes control codes, which a terminal would obey."""
    text = bytes(token if token < BYTE_VOCABULARY else 0 for token in tokens).decode(
        errors="replace"
    )
    return "".join(c if c in "\n\t" or (c.isprintable() and c != "\ufffd") else "?" for c in text)
