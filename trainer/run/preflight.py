"""Checks a config against its data and this machine, before any rank starts."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.slurm.step import gpus_are_bound
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checks.candidates import with_plain_kernels
from meshmoe.trainer.checks.requirements import check_patterns, hardware, require_tools
from meshmoe.trainer.config.fields import DeviceType, Precision
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.layout import (
    Layout,
    fewest_ranks,
    require_divides,
    resolve_layout,
    resolve_micro_batch,
)
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.train import count_steps
from meshmoe.trainer.data.corpus import Corpus, open_corpus
from meshmoe.trainer.data.vocabulary import resolve_vocabulary
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.auto import choose_layout

_MOST_LOCAL_RANKS = 512


class Allocation(NamedTuple):
    """Ranks that will be started on other machines."""

    nodes: int
    ranks_per_node: int
    device_type: DeviceType


def with_vocabulary(config: RunConfig, corpus: Corpus) -> RunConfig:
    model = config.model
    try:
        size = resolve_vocabulary(model.vocab_size, corpus, model.revision_of(corpus.tokenizer))
        model = replace(model, vocab_size=size)
    except ValueError as error:
        raise UserError(str(error)) from None
    return replace(config, model=model, data=replace(config.data, tokenizer=corpus.tokenizer))


def prepare_job(
    config: RunConfig, corpus: Corpus | None = None, allocation: Allocation | None = None
) -> Job:
    """With an `allocation` the job is only for checking: its ranks settle the rest themselves."""
    ranks = least_world_size(config)
    if ranks > _MOST_LOCAL_RANKS and allocation is None and rank_from_environment() is None:
        raise UserError(
            f"This layout has {ranks:,} ranks, and the limit on one machine is "
            f"{_MOST_LOCAL_RANKS}. Use a launcher, or trace it with `meshmoe plan +rehearse=true`."
        )
    corpus = corpus or open_corpus(config)
    config = with_vocabulary(config, corpus)
    steps = count_steps(config.train, len(corpus.train))

    reasons: list[str] = []
    if config.parallel.search:
        config, reasons = choose_layout(config, corpus.separates_documents, allocation)
    if allocation is None:
        device_type, devices, precision = hardware(config)
        layout = _layout(config, devices)
    else:
        nodes, per_node, device_type = allocation
        likely: Precision = "fp32" if device_type == "cpu" else "bf16"
        precision = likely if config.precision == "auto" else config.precision
        layout = resolve_layout(nodes * per_node, per_node, config.parallel.sizes)
    train = config.train
    batch = train.global_batch_size, train.micro_batch_size, layout.size("data")
    if layout.pipeline > 1:
        micro = config.parallel.stages(config.model.num_layers).micro_batch_size(*batch)
    else:
        micro = resolve_micro_batch(*batch)
    check_patterns(config)
    if device_type == "cpu":  # on a GPU, each `auto` is settled by a trial on the ranks
        config = with_plain_kernels(config)
    twins = layout.tensor // math.gcd(layout.tensor, config.model.key_value_heads)
    layout = replace(layout, twins=twins)
    job = Job(
        config,
        layout,
        device_type,
        precision,
        steps,
        micro,
        corpus.separates_documents,
        tuple(reasons),
    )
    if isinstance(pooled := config.model.moe.lbl_process_group, int):
        what = "a pipeline stage's ranks" if layout.pipeline > 1 else "the world size"
        require_divides(
            "model.moe.lbl_process_group", pooled, f"{what}, {layout.stage}", layout.stage
        )
    if (traced := config.profile.steps) and traced[-1] > steps:
        key = "step_end" if config.profile.step_end else "step_start"
        raise UserError(f"profile.{key}={traced[-1]} is after the run's last step, {steps}.")
    require_tools(job, launched=allocation is not None or rank_from_environment() is not None)
    _check_first_weights(config)
    return job if allocation else _settle_gathering(job)


def local_ranks(job: Job) -> int:
    rank = rank_from_environment()
    return job.layout.world_size if rank is None else rank.local_size


def _settle_gathering(job: Job) -> Job:
    parallel, plan = job.config.parallel, job.config.fsdp_plan
    if parallel.keep_weights_gathered != "auto":
        return job

    def keeping(keep: bool) -> Job:
        settled = replace(parallel, keep_weights_gathered=keep)
        return replace(job, config=replace(job.config, parallel=settled))

    asked_to_free = plan.reshard_after_forward is True or plan.cpu_offload or plan.hook_modules
    if job.micro_batches == 1 or asked_to_free:
        return keeping(False)
    from meshmoe.trainer.engine.memory import affords_gathering, rank_memory

    return keeping(affords_gathering(keeping(True), rank_memory(job.device_type, local_ranks(job))))


def least_world_size(config: RunConfig) -> int:
    wish = config.parallel.world_size
    return fewest_ranks(config.parallel.sizes) if wish == "auto" else wish


def _layout(config: RunConfig, devices: int | None) -> Layout:
    wish, needed = config.parallel.world_size, least_world_size(config)
    if (rank := rank_from_environment()) is not None:
        world, per_node = rank.world_size, rank.local_size
        if wish not in ("auto", world):
            raise UserError(
                f"parallel.world_size={wish}, but the launcher started {world} ranks. "
                "Leave it at auto."
            )
    else:
        world = per_node = devices if devices and wish == "auto" else needed
    try:
        if devices and per_node > devices and not gpus_are_bound():
            raise UserError(f"{per_node} ranks on this machine need a GPU each.")
        return resolve_layout(world, per_node, config.parallel.sizes)
    except UserError as error:
        if devices is None:
            raise
        raise UserError(
            f"{error}\nGPUs visible here: {devices}. Add device=cpu to rehearse on the CPU."
        ) from None


def _check_first_weights(config: RunConfig) -> None:
    """Downloads them, if the run will need them."""
    model, checkpoint = config.model, config.checkpoint
    if model.path is None and not model.upcycle:
        return
    from meshmoe.trainer.pretrained.start import first_weights
    from meshmoe.trainer.pretrained.upcycle import slices

    if model.upcycle:
        slices(model)
    resumes = config.run_dir and history.saved_steps(Path(config.run_dir).absolute())
    if resumes or checkpoint.init_from or checkpoint.resume_from:
        return
    if model.path is None:
        raise UserError(
            "model.upcycle=true needs a dense model: model.path or checkpoint.init_from."
        )
    rank = rank_from_environment()
    first_weights(config, compare_tied_head=rank is None or rank.index == 0)
