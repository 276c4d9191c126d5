"""The start-up summary: the model, the layout, the plans, and notes on surprising settings."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from meshmoe.models.config import ModelConfig, MoEConfig, Span
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.parallel import ClusterConfig, ParallelConfig
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.config.plans import TpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.display import human
from meshmoe.trainer.errors import listed

_MAX_ROWS, _MAX_COLUMNS = 8, 16
_PIPELINE_KEYS = (
    "pipeline_schedule",
    "virtual_pipeline_size",
    "layers_per_virtual_stage",
    "layers_per_stage",
)


def rank_tables(layout: Layout, vision_plan: VisionPlanConfig | None = None) -> Iterator[str]:
    """Yield a table of the ranks in each view, with a row for each group of its innermost axis."""
    yield from _tables(layout, layout.shown_views, 0)
    if vision_plan is not None:
        encoder = vision_plan.encoder_layout(layout)
        views = {"images": encoder.shown_views["tokens"], "vision": encoder.shown_views["dense"]}
        yield from _tables(encoder, views, layout.world_size if vision_plan.own_ranks else 0)


def part_ranks(layout: Layout, vision_plan: VisionPlanConfig) -> dict[str, str]:
    """Name the ranks of the parts `vision` and `decoder`, given the decoder's layout."""
    last, own = layout.world_size - 1, vision_plan.own_ranks
    spans = {"vision": (last + 1, last + own) if own else (0, last), "decoder": (0, last)}
    return {part: f"rank {a}" if a == b else f"ranks {a}-{b}" for part, (a, b) in spans.items()}


def _tables(layout: Layout, views: Mapping[str, dict[str, int]], first_rank: int) -> Iterator[str]:
    width = len(str(first_rank + layout.world_size - 1))
    for name, view in views.items():
        yield f"  {name:<8} {' x '.join(f'{axis} {size}' for axis, size in view.items())}"
        *outer, inner = [axis for axis, size in view.items() if size > 1] or list(view)[-1:]
        firsts = range(0, layout.world_size, view[inner])
        for first in itertools.islice(firsts, _MAX_ROWS):
            coordinates = "".join(f"{axis} {layout.coordinate(axis, first)}, " for axis in outer)
            ranks = [f"{first_rank + rank:>{width}}" for rank in layout.members(inner, first)]
            if len(ranks) > _MAX_COLUMNS:
                ranks[_MAX_COLUMNS - 2 : -1] = ["..."]
            yield f"{'':<11}{coordinates}along {inner} | {' '.join(ranks)} |"
        if len(firsts) > _MAX_ROWS:
            yield f"{'':<11}and {len(firsts) - _MAX_ROWS} more rows"


def _describe_nodes_and_stages(job: Job) -> Iterator[str]:
    layout, stages = job.layout, job.stages
    if crossing := layout.axes_across_nodes():
        yield f"nodes    of {layout.ranks_per_node} ranks, crossed by the axes {listed(crossing)}"
    elif layout.world_size > 1:
        yield "nodes    one, so no axis crosses the network"
    if layout.pipeline == 1:
        return
    yield f"stages   {len(stages.layer_counts)}, in the schedule {stages.schedule}"
    for rank in range(layout.pipeline):
        held = map(_describe_stage, stages.held_by(rank).values())
        yield f"{'':<11}pipeline {rank} | {' | '.join(held)} |"


def _describe_stage(span: Span) -> str:
    modules = summarise(f"layers.{layer}" for layer in span.layers)
    if span.first:
        modules.insert(0, "embed")
    if span.last:
        modules.append("head")
    return " + ".join(modules)


def _unused_axis_keys(config: RunConfig) -> Iterator[str]:
    parallel, default = config.parallel, ParallelConfig()
    changed = [key for key in _PIPELINE_KEYS if getattr(parallel, key) != getattr(default, key)]
    if changed and parallel.pipeline_parallel_size == 1:
        yield f"there is no pipeline, so these keys of parallel do nothing: {listed(changed)}"
    plan, usual = config.tp_plan, TpPlanConfig()
    chooses_norms = plan.sequence_parallel not in ([], usual.sequence_parallel)
    if parallel.tensor_parallel_size == 1 and (plan != usual or not parallel.sequence_parallel):
        yield "tp_plan and parallel.sequence_parallel do nothing: the tensor axis has one rank"
    elif not parallel.sequence_parallel and chooses_norms:
        yield "tp_plan.sequence_parallel does nothing: parallel.sequence_parallel is false"


def _describe_layers(model: ModelConfig) -> str:
    text = f"{model.num_layers} layers"
    if model.recurrent_shapes:
        mixers = Counter(map(model.mixer, range(model.num_layers)))
        text += f" ({', '.join(f'{n} {name}' for name, n in mixers.items() if name != 'none')})"
    return f"{text} and {model.mtp.num_layers} for MTP" if model.mtp.num_layers else text


def _describe_experts(job: Job) -> str:
    model, moe, plan = job.config.model, job.config.model.moe, job.config.ep_plan
    if not model.moe_layers:
        return "none: every layer is dense"
    shared = f" and {moe.num_shared_experts} shared" if moe.num_shared_experts else ""
    dispatcher = ""
    if job.layout.expert > 1:
        overlapped = "overlapped, " if plan.overlap_microbatches else ""
        spare = f"{plan.spare_slots} redundant a rank, " if plan.spare_slots else ""
        dispatcher = f"{plan.dispatcher}, {overlapped}{spare}"
    return (
        f"top-{moe.top_k} of {moe.num_experts}{shared}, {model.expert_width} wide, in "
        f"{len(model.moe_layers)} layers; {moe.router.score} router; {dispatcher}{plan.backend}"
    )


def _describe_vision(job: Job) -> Iterator[str]:
    if vision := job.config.model.vision:
        plan, side = job.config.vision_plan, vision.patch_size * vision.merge_size
        ranks = part_ranks(job.layout, plan)
        yield (
            f"vision   {vision.num_layers} layers, a token for {side} x {side} pixels; "
            f"{plan.kind} on {ranks['vision']}, the decoder on {ranks['decoder']}"
        )


def _describe_storage(job: Job) -> Iterator[str]:
    config, optimizer = job.config, job.config.optimizer
    parts = []
    if optimizer.rounds:
        dtypes = f"{optimizer.master_dtype} master weights, {optimizer.state_dtype} optimizer state"
        parts.append(f"{dtypes} (kernels.optimizer={config.kernels.optimizer})")
    if optimizer.reuse_fp32_param:
        parts.append("the bf16 weights are half of their masters")
    if optimizer.cpu_offload:
        parts.append(f"up to {optimizer.cpu_offload:.0%} of the state on the host")
    if parts:
        yield f"storage  {'; '.join(parts)}"
    if job.is_fp8:
        how = f"kernels.fp8={config.kernels.fp8}"
        if config.kernels.fp8 in ("auto", "emulated"):
            how = f"EMULATED exactly in {job.precision}, which is slower than without FP8"
        yield f"fp8      {config.model.fp8.recipe} scales; {how}"


def _changed_moe_keys(moe: MoEConfig) -> list[str]:
    """Return the keys that differ from their defaults, except those that also shape dense FFNs."""
    sizes = ("num_experts", "top_k", "ffn_hidden_size", "gated", "activation", "num_shared_experts")
    default = vars(MoEConfig())
    return [key for key, value in vars(moe).items() if key not in sizes and value != default[key]]


def _unused_dispatch_keys(job: Job) -> Iterator[str]:
    plan, layout = job.config.ep_plan, job.layout
    if plan.load_from and not job.reasons:
        yield "ep_plan.load_from does nothing here: it is for `meshmoe plan` and parallel=auto"
    if layout.expert == 1:
        if plan.dispatcher not in ("alltoall", "megablocks"):
            yield f"ep_plan={plan.dispatcher} moves no tokens: the expert axis has one rank"
        keys = {
            "overlap_microbatches": plan.overlap_microbatches,
            "redundant_experts": plan.spare_slots,
        }
        for key, value in keys.items():
            if value:
                yield f"ep_plan.{key} does nothing: the expert axis has one rank"
    elif plan.dispatcher == "hierarchical" and not layout.has_two_hops:
        where = "one rank on each node" if layout.size("expert_within") == 1 else "one node"
        where += " (ep_plan.ranks_per_node)"
        yield f"ep_plan=hierarchical is alltoall here: an expert group has {where}"


def notes(job: Job) -> Iterator[str]:
    """Yield notes on settings that do nothing here, or that a reader of the log should know of."""
    config, moe = job.config, job.config.model.moe
    if moe.num_experts and moe.router.force_balance:
        yield "FORCED BALANCE: tokens go to the experts round-robin. This is for benchmarks only"
    for setting in moe.layout_dependent_settings():
        yield f"with {setting}, the layout and the micro-batch size change what is learnt"
    yield from _unused_dispatch_keys(job)
    yield from _unused_axis_keys(config)
    if config.cluster != ClusterConfig() and not job.reasons:
        yield "the keys of cluster do nothing here: they are for `meshmoe plan` and parallel=auto"
    if not moe.num_experts and (unused := _changed_moe_keys(moe)):
        yield f"no layer has experts, so these keys of model.moe do nothing: {', '.join(unused)}"
    if config.model.vision and not job.trains_on_images:
        yield "the training data has no images, so the vision encoder is frozen"
    if config.lora and moe.router.bias_update_rate:
        yield "LoRA freezes the routers, so model.moe.router.bias_update_rate moves no bias"
    if config.recompute_plan.kind == "offload" and job.device_type == "cpu":
        yield "recompute_plan=offload saves no memory on a CPU: it copies within host memory"
    if config.optimizer.cpu_offload and job.device_type == "cpu":
        yield "optimizer.cpu_offload saves no memory on a CPU: it copies within host memory"
    if config.parallel.keep_weights_gathered is True and job.micro_batches > 1:
        yield "weights stay gathered through a step (parallel.keep_weights_gathered)"
    if config.train.compile:
        yield "train.compile: the first step compiles, which may take a minute or two"
    schedule = config.schedule
    planned = schedule.warmup_steps + (schedule.decay_steps or 0)
    sizes = config.train.batch_sizes
    if planned > (steps := sizes.full_steps(job.steps)):
        length = f"the tokens of {steps:.1f}" if sizes.ramp else job.steps
        yield f"the schedule's warm-up and decay want {planned} steps, and the run has {length}"
    if sizes.ramp and sizes.ramp[-1][0] >= job.steps:
        yield f"the run ends within train.batch_size_ramp, and takes no step of {sizes.final}"


def _describe_ramp(job: Job) -> Iterator[str]:
    if (sizes := job.config.train.batch_sizes).ramp:
        parts = listed(f"{size} to step {last}" for last, size in sizes.ramp)
        yield f"ramp     batches of {parts}, then {sizes.final}. The schedule follows tokens"


def describe_run(
    job: Job,
    parameters: tuple[int, int],
    matches: Mapping[str, list[str]],
    data: Iterable[str],
) -> str:
    """Return the summary.

    `parameters` are the total and the active count, `matches` the modules that each key of the
    plans selects, and `data` the lines about the data.
    """
    config, ranks = job.config, job.world_size
    noun = "rank" if ranks == 1 else "ranks"
    model, train = config.model, config.train
    batch, length = train.global_batch_size, train.seq_length
    lines = [
        f"meshmoe: {ranks} {noun} on {job.device_type}, {job.precision}",
        f"model    {human(parameters[0])} parameters, {human(parameters[1])} active; "
        f"{_describe_layers(model)}, vocabulary {model.vocab_size}",
        f"experts  {_describe_experts(job)}",
        *_describe_vision(job),
        *_describe_storage(job),
        *data,
        f"steps    {job.steps} of {batch} x {length} tokens; a rank runs {job.micro_batches} x "
        f"{job.micro_batch_size} sequences",
        *_describe_ramp(job),
        *job.reasons,
        *job.kernel_lines,
        "meshes",
        *rank_tables(job.layout, config.vision_plan if model.vision else None),
        *_describe_nodes_and_stages(job),
        "plans",
    ]
    for key, names in matches.items():
        if names or key.endswith(".apply_modules"):
            lines.append(f"  {key:<29} {', '.join(summarise(names)) or 'nothing'}")
    return "\n".join(lines)
