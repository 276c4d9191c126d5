"""Turns a config into a `Job`, by checking it against its data and this machine.

This happens once, before any rank starts, so that a mistake is reported once and within seconds.
It resolves what the config leaves open: the vocabulary, the number of steps, the device, the
precision, the layout and the micro-batch size.
"""

from dataclasses import replace
from typing import NamedTuple

from meshmoe.launch.cpu import usable_cores
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.slurm.step import gpus_are_bound
from meshmoe.models.config.fields import DeviceType, Precision, divisors
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.history import continued_state
from meshmoe.trainer.checks.candidates import with_default_kernels, with_host_optimizer_kernel
from meshmoe.trainer.checks.requirements import check_patterns, hardware, require_tools
from meshmoe.trainer.config.job import Job, TeacherModel
from meshmoe.trainer.config.layout import (
    Layout,
    fewest_ranks,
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
from meshmoe.trainer.run.images import check_vision, with_image_settings
from meshmoe.trainer.run.ramp import ramp_offset, with_ramp, with_ramp_ahead
from meshmoe.trainer.stores import absolute

_LEAST_WORK_FOR_REPLICAS = 1 << 28  # multiply-adds of one expert matrix, in a layer on a rank
_MAX_LOCAL_RANKS = 512
_STREAMED_MICRO_BATCHES = 4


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
        ahead, reasons = choose_layout(ahead, corpus, allocation, teacher)
        config = with_ramp(ahead, config.train.batch_size_ramp)
    if allocation is None:
        device_type, gpus, precision = hardware(config)
        layout = _layout_here(config, gpus)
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
    job = _with_streamed_micro_batches(job)
    _check_teacher_layout(job)
    _check_prompts(config)
    _check_balance_group(job)
    _check_profiled_steps(job)
    require_tools(job, launched=launched)
    _check_initial_weights(config)
    if allocation is None:
        job = _resolve_saved_patches(_resolve_keep_weights_gathered(job))
        job = _resolve_redundant_experts(job)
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


def _resolve_redundant_experts(job: Job) -> Job:
    """Turn replicas on where they have been measured to pay.

    That is on CPU ranks that have a core each, and enough work to hide two more collectives.
    """
    model, plan, layout = job.config.model, job.config.ep_plan, job.layout
    if plan.redundant_experts != "auto":
        return job
    hidden = model.moe.latent_size or model.hidden_size
    work = job.local_tokens * model.moe.top_k * hidden * model.expert_width
    pays = (
        job.device_type == "cpu"
        and layout.expert > 1
        and plan.backend != "megablocks"
        and work >= _LEAST_WORK_FOR_REPLICAS
        # Every rank must come to the same answer, so a launcher's are taken to have their cores.
        and (rank_from_environment() is not None or job.world_size <= usable_cores())
    )
    plan = replace(plan, redundant_experts=2 if pays else 0)
    return replace(job, config=replace(job.config, ep_plan=plan))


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


def min_world_size(config: RunConfig) -> int:
    """Return `parallel.world_size`, or for `auto` the fewest ranks that the layout needs."""
    if (requested := config.parallel.world_size) != "auto":
        return requested
    return config.vision_plan.fewest_ranks(fewest_ranks(config.parallel.sizes))


def local_world_size(job: Job) -> int:
    """Return how many of the job's ranks run on this machine."""
    rank = rank_from_environment()
    return job.world_size if rank is None else rank.local_size


def _layout_here(config: RunConfig, gpus: int | None) -> Layout:
    """Lay the job out on a launcher's ranks, on this machine's GPUs, or on CPU processes."""
    requested, rank = config.parallel.world_size, rank_from_environment()
    if rank is not None:
        world, per_node = rank.world_size, rank.local_size
        if requested not in ("auto", world):
            raise UserError(
                f"parallel.world_size={requested}, but the launcher started {world} ranks. "
                "Leave it at auto."
            )
    elif gpus and requested == "auto":
        world = per_node = gpus
    else:
        world = per_node = min_world_size(config)
    try:
        if gpus and per_node > gpus and not gpus_are_bound():
            raise UserError(f"{per_node} ranks on this machine need a GPU each.")
        return config.vision_plan.decoder_layout(world, per_node, config.parallel.sizes)
    except UserError as error:
        if gpus is None:
            raise
        raise UserError(
            f"{error}\nGPUs visible here: {gpus}. Add device=cpu to rehearse on the CPU."
        ) from None


def _micro_batch_size(config: RunConfig, ahead: RunConfig, layout: Layout) -> int:
    """Fit the entire ramp, so that a resume is bit for bit, or else the part that is `ahead`."""
    try:
        return choose_micro_batch(config.train, config.stages(), layout.size("data"))
    except UserError:
        return choose_micro_batch(ahead.train, config.stages(), layout.size("data"))


def _with_streamed_micro_batches(job: Job) -> Job:
    """By default, split a rank's batch where a trained encoder has ranks of its own.

    The two parts form a pipeline then, which only several micro-batches keep busy.
    """
    config, local_batch = job.config, job.micro_batches * job.micro_batch_size
    if config.train.micro_batch_size or job.layout.pipeline > 1 or not config.vision_plan.own_ranks:
        return job
    from meshmoe.trainer.parallel.blueprint import Blueprint

    if not Blueprint.of(job).trains_vision:
        return job
    sizes = [
        n for n in divisors(job.micro_batch_size) if local_batch // n >= _STREAMED_MICRO_BATCHES
    ]
    return replace(job, micro_batch_size=max(sizes, default=1))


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


def _resolve_keep_weights_gathered(job: Job) -> Job:
    """Resolve `auto`: keep FSDP's weights unsharded between micro-batches if memory allows."""
    parallel, plan = job.config.parallel, job.config.fsdp_plan
    if parallel.keep_weights_gathered != "auto":
        return job

    def with_setting(keep: bool) -> Job:
        resolved = replace(parallel, keep_weights_gathered=keep)
        return replace(job, config=replace(job.config, parallel=resolved))

    asked_to_reshard = plan.reshard_after_forward is True or plan.cpu_offload or plan.hook_modules
    if job.micro_batches == 1 or asked_to_reshard:
        return with_setting(False)
    from meshmoe.trainer.engine.memory import can_keep_weights_gathered, rank_memory

    memory = rank_memory(job.device_type, local_world_size(job))
    return with_setting(can_keep_weights_gathered(with_setting(True), memory))


def _resolve_saved_patches(job: Job) -> Job:
    """Resolve `vision_plan.max_saved_patches=auto` from a rank's memory."""
    plan = job.config.vision_plan
    if not job.config.model.vision or plan.max_saved_patches != "auto":
        return job
    from meshmoe.trainer.engine.memory import rank_memory, saved_patches_within
    from meshmoe.trainer.parallel.blueprint import Blueprint

    if (layers := Blueprint.of(job).vision_backward_layers) is None:
        return job
    patches = saved_patches_within(job, layers, rank_memory(job.device_type, local_world_size(job)))
    plan = replace(plan, max_saved_patches=patches)
    return replace(job, config=replace(job.config, vision_plan=plan))
