"""`meshmoe eval`, from a config to its scores. torch is imported after the config's checks."""

import importlib.util
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from meshmoe.launch.rank import Rank
from meshmoe.models.config.fp8 import FP8_KEYS
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.reading import read_teacher
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import by_key, key_types
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.ranks import preload_for_ranks, run_on_ranks
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.run.world_size import local_world_size, min_world_size
from meshmoe.trainer.stores import absolute

Scores = dict[str, Any]

_CHOOSES_DATA = "data.kind", "data.path", "data.sources"
_SIZES = "precision", "train.seq_length", "train.global_batch_size", "eval.batches"


class Tasks(NamedTuple):
    """lm-eval's tasks, and the options for them."""

    names: list[str]
    limit: int | None
    num_fewshot: int | None
    include_path: str | None


def inherited_settings(path: str, explicit: Collection[str]) -> dict[str, Any]:
    """Return the keys that load the model at `path`, and that evaluate a run as it did itself.

    If the `explicit` keys choose other data, the run's data, sizes and objective do not apply.
    """
    for key in ("model.path", "checkpoint.init_from", "checkpoint.resume_from", "run_dir"):
        if key in explicit:
            raise UserError(f"{key} has no effect in `meshmoe eval`, which scores PATH.")
    folder = absolute(path, "PATH")
    if not (history.is_checkpoint(folder) or history.saved_steps(folder)):
        return {"model.path": path}
    checkpoint = history.newest_good(history.candidates("PATH", path), lambda _: None).checkpoint
    saved, keys = checkpoint.state, ["precision"]
    if "model.fc_type" not in explicit:
        keys += FP8_KEYS
    if not any(key.startswith(_CHOOSES_DATA) for key in explicit):
        keys += [key for key in key_types() if key.startswith(("data.", "objective."))]
        keys += [*_SIZES, "eval.sets"]
    settings = by_key(saved.config, keys) | {"checkpoint.init_from": path}
    if "objective.teacher" in settings and (teacher := read_teacher(checkpoint.folder)):
        settings["objective.teacher"] = teacher.path  # its step, and not its run's newest
    if settings.get("data.tokenizer"):  # the checkpoint has a copy of it
        del settings["data.tokenizer"]
    if "data.eval_fraction" in settings:
        settings["data.eval_fraction"] = min(settings["data.eval_fraction"], saved.unseen_fraction)
    if "objective.kind" in explicit:
        return {key: one for key, one in settings.items() if not key.startswith("objective.")}
    return settings


def _require_reference(config: RunConfig) -> None:
    """Refuse to score DPO without the run's reference: the model would be compared with itself."""
    saved = history.newest_state(config.checkpoint.init_from)
    trained = by_key(saved.config, ["objective.kind", "lora.apply_modules"]) if saved else {}
    if trained.get("objective.kind") != "dpo":
        raise UserError("objective=dpo needs a reference, which only a DPO run's checkpoint has.")
    if trained["lora.apply_modules"] != config.lora.apply_modules:
        raise UserError("DPO's reference was saved with the run's own `lora`. Leave that out.")


def check_and_score(config: RunConfig, tasks: Tasks | None) -> Scores | None:
    """Return the scores, or None on a launcher's ranks other than the first."""
    if tasks is not None and importlib.util.find_spec("lm_eval") is None:
        raise UserError("--tasks needs lm-eval: install meshmoe with its extra, `eval`.")
    if config.objective.kind == "dpo":
        _require_reference(config)
    preload_for_ranks(min_world_size(config))
    corpus = open_corpus(config)
    if not (corpus.evaluation or tasks or config.eval.prompts):
        raise UserError(
            "There is nothing to evaluate on. Give data.eval_fraction, eval.sets.NAME or --tasks."
        )
    job = replace(prepare_job(config, corpus), trains=False)
    from meshmoe.trainer.engine.out_of_memory import require_host_memory

    require_host_memory(job, local_world_size(job))
    if tasks is not None:
        from meshmoe.trainer.run.harness import task_manager

        if job.config.data.tokenizer is None:
            raise UserError("--tasks needs a tokenizer. Set data.tokenizer.")
        task_manager(tuple(tasks.names), tasks.include_path)
    return run_on_ranks(partial(_score_rank, job, tasks), job)


def _score_rank(job: Job, tasks: Tasks | None, rank: Rank) -> Scores | None:
    from meshmoe.trainer.checks.selection import choose_kernels, try_kernels
    from meshmoe.trainer.engine.evaluate import evaluate
    from meshmoe.trainer.metrics.jsonl import ANSWERS, finite_or_none
    from meshmoe.trainer.parallel.world import init_distributed, make_watchdog
    from meshmoe.trainer.run.answers import Answerer
    from meshmoe.trainer.run.driver import start_run
    from meshmoe.trainer.run.resume import agree_on_start
    from meshmoe.trainer.run.state import restore_reference

    timeout, trials = job.config.parallel.timeout_seconds, try_kernels(job, rank)
    scores: Scores = {}
    with init_distributed(rank, job.device_type, timeout) as device:
        job = choose_kernels(job, trials)
        with make_watchdog(rank, timeout):
            corpus = open_corpus(job.config)
            start = agree_on_start(job, corpus)
            run, weights = start_run(job, device, corpus, start)
            if job.config.objective.kind == "dpo" and start.checkpoint is not None:
                restore_reference(run, start.checkpoint)
            if corpus.evaluation:
                losses = evaluate(run.stepper, run.loader, corpus, job.config.eval.batches)
                scores |= {k: finite_or_none(v) for k, v in losses.items() if "/layer_" not in k}
            if job.config.eval.prompts:
                scores[ANSWERS] = Answerer(run, weights.files)()
        if tasks is not None:
            from meshmoe.trainer.run.harness import run_tasks

            scores["tasks"] = run_tasks(run, weights.files, tasks)
    return scores if rank.index == 0 else None
