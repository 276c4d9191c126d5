"""Turns a config into a `Job`, by checking it against its data and this machine.

This happens once, before any rank starts, so that a mistake is reported once and within seconds.
It resolves what the config leaves open: the vocabulary, the number of steps, the device, the
precision, the layout and the micro-batch size.
"""

from dataclasses import replace
from typing import NamedTuple

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.history import continued_state
from meshmoe.trainer.checks.candidates import with_default_kernels, with_host_optimizer_kernel
from meshmoe.trainer.checks.requirements import check_patterns, hardware, require_tools
from meshmoe.trainer.config.job import Job, TeacherModel
from meshmoe.trainer.config.layout import (
    Layout,
    require_divides,
    with_dispatch_nodes,
    with_replicated_heads,
)
from meshmoe.trainer.config.micro_batch import choose_micro_batch
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.train import count_steps
from meshmoe.trainer.data.corpus import Corpus, open_corpus, resolve_vocabulary
from meshmoe.trainer.engine.callback import check_callbacks
from meshmoe.trainer.errors import NoEffectError, UserError
from meshmoe.trainer.planner.auto import choose_layout
from meshmoe.trainer.run.auto_settings import (
    resolve_keep_weights_gathered,
    resolve_redundant_experts,
    resolve_saved_patches,
    with_streamed_micro_batches,
)
from meshmoe.trainer.run.images import check_vision, with_image_settings
from meshmoe.trainer.run.ramp import ramp_offset, with_ramp, with_ramp_ahead
from meshmoe.trainer.run.world_size import layout_here, min_world_size
from meshmoe.trainer.stores import absolute

_MAX_LOCAL_RANKS = 512


class Allocation(NamedTuple):
    """Ranks that will be started on other machines, as by a SLURM submission."""

    nodes: int
    ranks_per_node: int
    device_type: DeviceType


def prepare_job(
    config: RunConfig, corpus: Corpus | None = None, allocation: Allocation | None = None
) -> Job:
    """Resolve the config's open values and return the job, or raise a `UserError`.

    With an `allocation` the job serves only as a check: the ranks prepare it again on their nodes.
    """
    launched = allocation is not None or rank_from_environment() is not None
    ranks = min_world_size(config)
    if ranks > _MAX_LOCAL_RANKS and not launched:
        raise UserError(
            f"This layout has {ranks:,} ranks, and the limit on one machine is "
            f"{_MAX_LOCAL_RANKS}. Use a launcher, or trace it with `meshmoe plan +rehearse=true`."
        )
    check_callbacks(config)
    corpus = corpus or open_corpus(config)
    config = with_vocabulary(config, corpus)
    state = continued_state(config)
    ahead = with_ramp_ahead(config, state)
    steps = count_steps(config.train, len(corpus.train), ramp_offset(config.train, state))

    reasons: list[str] = []
    teacher = teacher_of(config)
    if config.parallel.search:
        ahead, reasons = choose_layout(ahead, state, corpus, allocation, teacher)
        config = with_ramp(ahead, config.train.batch_size_ramp)
    if allocation is None:
        device_type, gpus, precision = hardware(config)
        layout = layout_here(config, gpus)
    else:
        nodes, per_node, device_type = allocation
        likely: Precision = "fp32" if device_type == "cpu" else "bf16"
        precision = likely if config.precision == "auto" else config.precision
        layout = config.vision_plan.decoder_layout(
            nodes * per_node, per_node, config.parallel.sizes
        )
    micro_batch_size = _micro_batch_size(config, ahead, layout)
    check_patterns(config)
    config = with_host_optimizer_kernel(config, device_type)
    if device_type == "cpu":  # on a GPU, the ranks choose each `auto` kernel by a trial
        config = with_default_kernels(config)
    layout = with_dispatch_nodes(with_replicated_heads(layout, config.model), config.ep_plan)
    job = Job(
        config,
        layout,
        device_type,
        precision,
        steps,
        micro_batch_size,
        corpus.separates_documents,
        tuple(reasons),
        teacher=teacher,
        trains_on_images=corpus.trains_on_images,
    )
    check_vision(job, corpus)
    job = with_streamed_micro_batches(job)
    _check_teacher_layout(job)
    _check_prompts(config)
    _check_balance_group(job)
    _check_profiled_steps(job)
    require_tools(job, launched=launched)
    _check_initial_weights(config)
    if allocation is None:
        job = resolve_saved_patches(resolve_keep_weights_gathered(job))
        job = resolve_redundant_experts(job)
    _check_optimizer_storage(job)
    return job


def with_vocabulary(config: RunConfig, corpus: Corpus) -> RunConfig:
    """Return the config with the vocabulary, tokenizer and image sizes that its data implies."""
    model = with_image_settings(config.model, corpus)
    try:
        size = resolve_vocabulary(model.vocab_size, corpus, model.revision_of(corpus.tokenizer))
        model = replace(model, vocab_size=size)
    except ValueError as error:
        raise UserError(str(error)) from None
    return replace(config, model=model, data=replace(config.data, tokenizer=corpus.tokenizer))


def teacher_of(config: RunConfig) -> TeacherModel | None:
    """Return the run's teacher, if it has one, once its vocabulary is resolved."""
    if config.objective.teacher is None:
        return None
    from meshmoe.trainer.pretrained.teacher import resolve_teacher

    return resolve_teacher(config)


def _check_teacher_layout(job: Job) -> None:
    """Refuse axes that the teacher cannot take, and download and check its weights."""
    if job.teacher is None:
        return
    from meshmoe.trainer.pretrained.teacher import teacher_source

    teacher = job.teacher_job()
    try:
        check_patterns(teacher.config)
        teacher_source(job.teacher)
    except UserError as error:
        raise UserError(f"objective.teacher: {error}") from None


def _check_optimizer_storage(job: Job) -> None:
    optimizer = job.config.optimizer
    optimizer.require_few_micro_batches(job.micro_batches)
    if optimizer.state_dtype == "int8" or optimizer.reuse_fp32_param:
        from meshmoe.trainer.checks import storage

        storage.require_uncut_blocks(job)
        if optimizer.reuse_fp32_param and job.config.parallel.keep_weights_gathered != "auto":
            storage.require_lasting_copy(job)


def _check_prompts(config: RunConfig) -> None:
    if config.eval.prompts and config.data.tokenizer is None:
        raise UserError("eval.prompts needs a tokenizer. Set data.tokenizer.")
    if config.eval.prompts and not (config.eval.every or config.eval.at_start is True):
        raise NoEffectError("eval.prompts has no effect with eval.every=0.", "eval.prompts")


def _micro_batch_size(config: RunConfig, ahead: RunConfig, layout: Layout) -> int:
    """Fit the entire ramp, so that a resume is bit for bit, or else the part that is `ahead`."""
    try:
        return choose_micro_batch(config.train, config.stages(), layout.size("data"))
    except UserError:
        return choose_micro_batch(ahead.train, config.stages(), layout.size("data"))


def _check_balance_group(job: Job) -> None:
    """Refuse a group for the load-balancing loss whose size does not divide a stage's ranks."""
    size, layout = job.config.model.moe.lbl_process_group, job.layout
    if isinstance(size, int):
        what = "a pipeline stage's ranks" if layout.pipeline > 1 else "the world size"
        key = "model.moe.lbl_process_group"
        require_divides(key, size, f"{what}, {layout.stage}", layout.stage)


def _check_profiled_steps(job: Job) -> None:
    profile = job.config.profile
    if profile.steps and profile.steps[-1] > job.steps:
        key = "step_end" if profile.step_end else "step_start"
        raise UserError(
            f"profile.{key}={profile.steps[-1]} is after the run's last step, {job.steps}."
        )


def _check_initial_weights(config: RunConfig) -> None:
    """Check the pretrained weights that the run starts from, if any, and download them."""
    model, checkpoint = config.model, config.checkpoint
    if model.path is None and not (model.upcycle or config.lora.path or config.lora.base_path):
        return
    from meshmoe.trainer.pretrained.initial import initial_weights
    from meshmoe.trainer.pretrained.upcycle import granularity

    if model.upcycle:
        granularity(model)  # refuses an expert width that does not divide the dense one
    resumes = config.run_dir and history.saved_steps(absolute(config.run_dir, "run_dir"))
    if resumes or checkpoint.init_from or checkpoint.resume_from:
        return
    if model.path is None and model.upcycle:
        raise UserError(
            "model.upcycle=true needs a dense model: model.path or checkpoint.init_from."
        )
    rank = rank_from_environment()
    initial_weights(config, compare_tied_head=rank is None or rank.index == 0)
