"""Puts layouts, machines and estimates into words."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from meshmoe.trainer.display import human, human_bytes, table
from meshmoe.trainer.errors import listed
from meshmoe.trainer.metrics.mfu import run_flops_per_token
from meshmoe.trainer.planner.cost.encoder import encoder_flops
from meshmoe.trainer.planner.cost.experts import imbalance, rank_imbalance
from meshmoe.trainer.planner.cost.limits import unmodelled
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.setting import Setting
from meshmoe.trainer.planner.cost.timing import ranks_on_a_node
from meshmoe.trainer.planner.search.best_first import Estimate, Search

# The parts of memory whose field name does not say enough.
PART_NAMES = {
    "gathered": "gathered units",
    "activations": "saved activations",
    "dispatch": "dispatch buffers",
    "pipeline": "pipeline buffers",
}
_AXIS_NAMES = {"expert_across": "expert", "expert_within": "expert"}
# Each unit of time, in seconds, and the least number of it that is shown.
_TIME_UNITS = ("days", 86400, 2), ("h", 3600, 1.5), ("min", 60, 1.5), ("s", 1, 1)


def duration(seconds: float) -> str:
    for unit, size, least in _TIME_UNITS:
        if seconds >= least * size:
            decimals = 1 if seconds < 100 * size else 0
            return f"{seconds / size:,.{decimals}f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def labelled(label: str, text: str) -> list[str]:
    """Wrap text into lines, with a label in the left margin."""
    return textwrap.wrap(
        text,
        100,
        initial_indent=f"{label:<9}",
        subsequent_indent=" " * 9,
        break_long_words=False,
        break_on_hyphens=False,
    )


def describe_layout(setting: Setting) -> str:
    """Name the axes that have several ranks, the micro-batch size and the recompute."""
    choice, layout = setting.choice, setting.layout
    counts, schedule = choice.stages.layer_counts, str(choice.stages.schedule)
    if len(counts) > choice.pipeline:
        schedule += f" x {len(counts) // choice.pipeline}"
    if len(set(counts)) > 1:
        schedule += f", last stage of {counts[-1]}"
    dispatch = f"{choice.dispatcher}, overlapped" if setting.overlaps else choice.dispatcher
    if setting.spare_slots:
        dispatch += f", {setting.spare_slots} redundant"
    details = {"pipeline": f" ({schedule})", "expert": f" ({dispatch})"}
    axes = ["pipeline", "tensor", "ulysses", "ring", "fsdp", "replicate"]
    if setting.model.moe_layers:
        axes += ["expert", "expert_tensor", "expert_fsdp", "expert_replicate"]
    words = [f"{a} {layout.size(a)}{details.get(a, '')}" for a in axes if layout.size(a) > 1]
    if choice.keep_gathered:
        words.append("kept gathered")
    words.append(f"micro-batch {choice.micro_batch}")
    kind, layers = choice.recompute
    if kind != "none":
        words.append(f"{kind} recompute of the first {layers}" if layers else f"{kind} recompute")
    return listed(words)


def describe_layouts(estimate: Estimate) -> str:
    """Describe the decoder's layout, and the vision encoder's if it runs."""
    text = describe_layout(estimate.setting)
    if estimate.encoder is None or estimate.setting.workload.profile.images is None:
        return text
    vision, saved, _ = estimate.encoder
    plan, layout = vision.encoders.plan, vision.encoders.layout
    words = [f"dist_train on {plan.own_ranks}" if plan.own_ranks else plan.kind]
    axes = "tensor", "ulysses", "fsdp", "replicate"
    words += (f"{axis} {layout.size(axis)}" for axis in axes if layout.size(axis) > 1)
    if plan.micro_batch_size:
        words.append(f"micro-batch {plan.micro_batch_size}")
    if recomputed := vision.recomputed(saved):
        words.append(f"{recomputed:.0%} recomputed")
    return f"{text}; encoder {listed(words)}"


def parts(estimate: Estimate) -> dict[str, dict[str, float]]:
    """Return the ranks, time, imbalance and memory of each part of a model that reads images."""
    setting, time = estimate.setting, estimate.time
    if estimate.encoder is None or setting.workload.profile.images is None:
        return {}
    vision, saved, decoder_peak = estimate.encoder
    decoder = {
        "ranks": setting.layout.world_size,
        "seconds": time.total - time.encoder,
        "imbalance": rank_imbalance(setting).per_layer,
        "memory_bytes": round(decoder_peak),
    }
    encoder = {
        "ranks": vision.encoders.layout.world_size,
        "seconds": vision.encoder_seconds(saved),
        "imbalance": vision.encoders.own.load.imbalance,
        "memory_bytes": round(sum(vision.encoder_memory(saved))),
    }
    return {"decoder": decoder, "encoder": encoder}


def part_lines(estimate: Estimate) -> Iterator[str]:
    """Yield `parts` as a table."""
    rows = [["", "ranks", "time", "imbalance", "memory"]]
    for name, part in parts(estimate).items():
        figures = duration(part["seconds"]), f"{part['imbalance']:.2f}"
        rows.append([name, f"{part['ranks']:,}", *figures, human_bytes(part["memory_bytes"])])
    yield from (f"{'':9}{line}" for line in table(rows, "lrrrr"))


def describe_nodes(machine: Machine) -> str:
    devices = machine.name
    if machine.device_type == "cpu":
        devices = "CPU rank" if machine.per_node == 1 else "CPU ranks"
    nodes = "1 node" if machine.nodes == 1 else f"{machine.nodes} nodes"
    return f"{nodes} of {machine.per_node} {devices}"


def describe_machine(machine: Machine) -> str:
    text = f"{describe_nodes(machine)}, in {machine.precision}; {human_bytes(machine.memory)} each"
    return f"{text}, {human_bytes(machine.usable)} of it for tensors" if machine.reserved else text


def mfu(estimate: Estimate, tokens_per_second: float) -> float:
    """Return the MFU against the device's peak, or without one against its measured matmuls."""
    workload = estimate.setting.workload
    machine, teacher, train = workload.machine, workload.profile.teacher, workload.config.train
    flops: float = run_flops_per_token(workload.config, teacher.model if teacher else None)
    flops += encoder_flops(workload) / (train.global_batch_size * train.seq_length)
    peak = machine.world_size * (machine.peak_flops or machine.speeds.matmul)
    return tokens_per_second * flops / peak


def heading(search: Search, fitting: int) -> Iterator[str]:
    """Yield the lines that open the output of `meshmoe plan`."""
    train, profile = search.config.train, search.profile
    batch = f"{train.global_batch_size} x {train.seq_length} tokens a step"
    if train.batch_size_ramp:
        batch += f" after a ramp from {train.batch_sizes.at(1)}"
    if profile.document_length not in (None, train.seq_length):
        batch += f", in documents of about {profile.document_length:,}"
    yield from labelled("model", f"{human(profile.parameters(1).count)} parameters; {batch}")
    if images := profile.images:
        sizes = f"{images.count:,.0f} a step, with {images.patches:,.0f} patches"
        yield from labelled("images", f"{sizes}; the corpus's largest has {images.largest:,}")
    yield from labelled("cluster", describe_machine(search.machine))
    yield from labelled("speeds", search.machine.source)
    yield from labelled("layouts", _describe_search(search, fitting))


def _describe_search(search: Search, fitting: int) -> str:
    if search.tried == 1:
        return "the pins allow one, and it fits"
    how = "are all that the pins allow" if search.exhaustive else "were tried, best first"
    return f"{search.tried:,} {how}, and {fitting:,} {'fits' if fitting == 1 else 'fit'}"


def memory_lines(estimate: Estimate) -> Iterator[str]:
    sizes, extra_rows, _ = estimate.memory
    margin = "margin for uneven routing, between a rank's experts"
    if extra_rows:
        margin = f"margin for uneven routing: {extra_rows:.0%} more rows than the mean"
    names = PART_NAMES | {"margin": margin}
    for name, size in sizes._asdict().items():
        if size >= 1 or name not in ("pipeline", "margin"):
            yield f"{human_bytes(max(0, size)):>16}  {names.get(name, name)}"


def time_lines(estimate: Estimate) -> Iterator[str]:
    time, setting = estimate.time, estimate.setting
    terms = defaultdict(float, compute=time.compute, recompute=time.recompute)
    for axis, seconds in time.traffic.items():
        line = setting.layout.lines[axis]
        local = ranks_on_a_node(line, setting.workload.machine) == line.size
        where = "within a node" if local else "across nodes"
        terms[f"traffic on the {_AXIS_NAMES.get(axis, axis)} axis, {where}"] += seconds
    terms |= {"pipeline bubble": time.bubble, "optimizer": time.optimizer}
    waits = setting.workload.config.vision_plan.own_ranks
    terms["waiting for the vision encoder" if waits else "vision encoder"] = time.encoder
    yield from (f"{duration(seconds):>16}  {name}" for name, seconds in terms.items() if seconds)
    if time.hidden:
        yield f"{'-' + duration(time.hidden):>16}  of the traffic, which overlaps computation"
    if setting.workload.real_load is not None and setting.layout.expert > 1:
        busiest = rank_imbalance(setting)
        text = f"a layer's busiest expert rank has {busiest.per_layer:.2f} times the mean load"
        text += f", and at worst {busiest.worst_layer:.2f}"
        if setting.spare_slots:
            text += f". Without replicas it has {imbalance(setting, setting.layout.expert):.2f}"
        yield from labelled("routing", text)


def notes(search: Search, *, measured: bool = False) -> Iterator[str]:
    """Yield the reasons to doubt the estimates."""
    if search.machine.device_type != "cpu" and not measured:
        yield "GPU times are estimates until they are measured, as +measure=N does on the cluster"
    if search.config.model.vision and search.profile.images is None:
        yield "no image was found to train on, so the vision encoder costs only its weights"
    if keys := unmodelled(search.config):
        yield f"the estimates do not follow {listed(keys)}. Check them with +rehearse or +measure"
    if failure := search.profile.trace_failure:
        yield (
            f"your class could not be traced with fake tensors ({failure}), so the activations are "
            "those of the default layers. Check them with +measure"
        )


def explain_choice(search: Search, fit: Sequence[Estimate]) -> Iterator[str]:
    """Yield the lines with which a run explains the layout that was chosen for it."""
    best = fit[0]
    yield from labelled("chose", describe_layouts(best))
    runner_up = ""
    if len(fit) > 1:
        layout, speed = describe_layouts(fit[1]), human(fit[1].tokens_per_second)
        runner_up = f" The next is {layout}, at {speed}."
    yield from labelled(
        "why",
        f"it is the fastest that fits, at an estimated {human(best.tokens_per_second)} tokens/s in "
        f"{human_bytes(best.memory.peak)} of {human_bytes(search.machine.usable)} a rank."
        f"{runner_up} Layouts: {_describe_search(search, len(fit))}. "
        f"Speeds: {search.machine.source}.",
    )
    for note in notes(search):
        yield from labelled("note", note)
