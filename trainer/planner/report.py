"""Puts layouts, machines and estimates into words."""

import textwrap
from collections.abc import Iterator, Sequence

from meshmoe.trainer.display import human, human_bytes
from meshmoe.trainer.errors import listed
from meshmoe.trainer.metrics.mfu import run_flops_per_token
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
    details = {"pipeline": f" ({schedule})", "expert": f" ({choice.dispatcher})"}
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


def describe_nodes(machine: Machine) -> str:
    devices = machine.name
    if machine.device_type == "cpu":
        devices = "CPU rank" if machine.per_node == 1 else "CPU ranks"
    nodes = "1 node" if machine.nodes == 1 else f"{machine.nodes} nodes"
    return f"{nodes} of {machine.per_node} {devices}"


def describe_machine(machine: Machine) -> str:
    text = f"{describe_nodes(machine)}, in {machine.precision}; {human_bytes(machine.memory)} each"
    return f"{text}, {human_bytes(machine.usable)} of it for tensors" if machine.reserved else text


def mfu(setting: Setting, tokens_per_second: float) -> float:
    """Return the MFU against the device's peak, or without one against its measured matmuls."""
    machine = setting.workload.machine
    teacher = setting.workload.profile.teacher
    flops = run_flops_per_token(setting.workload.config, teacher.model if teacher else None)
    peak = machine.world_size * (machine.peak_flops or machine.speeds.matmul)
    return tokens_per_second * flops / peak


def heading(search: Search, fitting: int) -> Iterator[str]:
    """Yield the lines that open the output of `meshmoe plan`."""
    train, profile = search.config.train, search.profile
    batch = f"{train.global_batch_size} x {train.seq_length} tokens a step"
    if profile.document_length not in (None, train.seq_length):
        batch += f", in documents of about {profile.document_length:,}"
    yield from labelled("model", f"{human(profile.parameters(1).count)} parameters; {batch}")
    yield from labelled("cluster", describe_machine(search.machine))
    yield from labelled("speeds", search.machine.source)
    yield from labelled("layouts", _describe_search(search, fitting))


def _describe_search(search: Search, fitting: int) -> str:
    if search.tried == 1:
        return "the pins allow one, and it fits"
    how = "are all that the pins allow" if search.exhaustive else "were tried, best first"
    return f"{search.tried:,} {how}, and {fitting:,} {'fits' if fitting == 1 else 'fit'}"


def memory_lines(estimate: Estimate) -> Iterator[str]:
    parts, extra_rows = estimate.memory
    margin = "margin for uneven routing, between a rank's experts"
    if extra_rows:
        margin = f"margin for uneven routing: {extra_rows:.0%} more rows than the mean"
    names = PART_NAMES | {"margin": margin}
    for name, size in parts._asdict().items():
        if size >= 1 or name not in ("pipeline", "margin"):
            yield f"{human_bytes(max(0, size)):>16}  {names.get(name, name)}"


def time_lines(estimate: Estimate) -> Iterator[str]:
    time, setting = estimate.time, estimate.setting
    parts = {"compute": time.compute, "recompute": time.recompute}
    for axis, seconds in time.traffic.items():
        line = setting.layout.lines[axis]
        local = ranks_on_a_node(line, setting.workload.machine) == line.size
        where = "within a node" if local else "across nodes"
        parts[f"traffic on the {axis} axis, {where}"] = seconds
    parts |= {"pipeline bubble": time.bubble, "optimizer": time.optimizer}
    yield from (f"{duration(seconds):>16}  {name}" for name, seconds in parts.items() if seconds)
    if time.hidden:
        yield f"{'-' + duration(time.hidden):>16}  of the traffic, which overlaps computation"


def notes(search: Search, *, measured: bool = False) -> Iterator[str]:
    """Yield the reasons to doubt the estimates."""
    if search.machine.device_type != "cpu" and not measured:
        yield "GPU times are estimates until they are measured, as +measure=N does on the cluster"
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
    yield from labelled("chose", describe_layout(best.setting))
    runner_up = ""
    if len(fit) > 1:
        layout, speed = describe_layout(fit[1].setting), human(fit[1].tokens_per_second)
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
