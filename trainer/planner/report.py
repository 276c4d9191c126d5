"""Estimates in words and tables."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from meshmoe.models.flops import flops_per_token
from meshmoe.trainer.display import human, human_bytes
from meshmoe.trainer.errors import listed
from meshmoe.trainer.planner.cost.limits import unmodelled
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.shapes import Setting
from meshmoe.trainer.planner.cost.timing import on_a_node
from meshmoe.trainer.planner.search.search import Estimate, Search

PARTS = {
    "gathered": "gathered units",
    "activations": "saved activations",
    "dispatch": "dispatch buffers",
    "pipeline": "pipeline buffers",
}


def duration(seconds: float) -> str:
    for size, least, unit in ((86400, 2, "days"), (3600, 1.5, "h"), (60, 1.5, "min"), (1, 1, "s")):
        if seconds >= least * size:
            return f"{seconds / size:,.{int(seconds < 100 * size)}f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def labelled(label: str, text: str) -> list[str]:
    indents = f"{label:<9}", " " * 9
    return textwrap.wrap(
        text,
        100,
        initial_indent=indents[0],
        subsequent_indent=indents[1],
        break_long_words=False,
        break_on_hyphens=False,
    )


def layout_words(setting: Setting) -> str:
    choice, layout = setting.choice, setting.layout
    counts = choice.stages.layer_counts
    own, uneven = (
        len(counts) // choice.pipeline,
        f", last stage of {counts[-1]}" * (len(set(counts)) > 1),
    )
    details = {
        "pipeline": f" ({choice.stages.schedule}{f' x {own}' * (own > 1)}{uneven})",
        "expert": f" ({choice.dispatcher})",
    }
    axes = "pipeline", "tensor", "ulysses", "ring", "fsdp", "replicate"
    of_experts = "expert", "expert_tensor", "expert_fsdp", "expert_replicate"
    words = [
        f"{axis} {size}{details.get(axis, '')}"
        for axis in axes + of_experts * bool(setting.shapes.sparse)
        if (size := layout.size(axis)) > 1
    ]
    words += ["kept gathered"] * choice.keep_gathered + [f"micro-batch {choice.micro_batch}"]
    kind, layers = choice.recompute
    return listed(
        words + [f"{kind} recompute{f' of the first {layers}' * bool(layers)}"] * (kind != "none")
    )


def mfu(setting: Setting, tokens_per_second: float) -> float:
    """Of the device's peak, or where that is not known, of its measured products."""
    shapes, machine = setting.shapes, setting.shapes.machine
    flops = flops_per_token(shapes.model, shapes.config.train.seq_length)
    return (
        tokens_per_second
        * flops
        / machine.world_size
        / (machine.peak_flops or machine.speeds.matmul)
    )


def describe_machine(machine: Machine) -> str:
    nodes, ranks = machine.nodes, machine.per_node
    kind = f"{machine.name}" if machine.device_type != "cpu" else f"CPU rank{'s' * (ranks > 1)}"
    usable = f", {human_bytes(machine.usable)} of it for tensors" * bool(machine.reserved)
    return (
        f"{nodes} node{'s' * (nodes > 1)} of {ranks} {kind}, in {machine.precision}; "
        f"{human_bytes(machine.memory)} each{usable}"
    )


def heading(search: Search, fitting: int) -> Iterator[str]:
    config, machine, shapes = search.config, search.machine, search.shapes
    train = config.train
    batch = f"{train.global_batch_size} x {train.seq_length} tokens a step"
    yield from labelled("model", f"{human(shapes.parameters)} parameters; {batch}")
    yield from labelled("cluster", describe_machine(machine))
    yield from labelled("speeds", machine.source)
    yield from labelled("layouts", searched(search, fitting))


def searched(search: Search, fitting: int) -> str:
    how = "are all that the pins allow" if search.whole else "were tried, best first"
    if search.tried == 1:
        return "the pins allow one, and it fits"
    return f"{search.tried:,} {how}, and {fitting:,} fit{'s' * (fitting == 1)}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """The last column is text, and the others are numbers."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header) - 1)]
    for line in lines:
        yield "  ".join([*map(str.rjust, line, widths), line[-1]]).rstrip()


def memory_lines(estimate: Estimate) -> Iterator[str]:
    parts, uneven = estimate.memory
    more = f": {uneven:.0%} more rows than the mean" if uneven else ", between a rank's experts"
    names = PARTS | {"margin": f"margin for uneven routing{more}"}
    for name, size in parts._asdict().items():
        if size >= 1 or name not in ("pipeline", "margin"):
            yield f"{human_bytes(max(0, size)):>16}  {names.get(name, name)}"


def time_lines(estimate: Estimate) -> Iterator[str]:
    time, setting = estimate.time, estimate.setting
    parts = {"compute": time.compute, "recompute": time.recompute}
    for axis, seconds in time.traffic.items():
        line = setting.layout.lines[axis]
        near = on_a_node(line, setting.shapes.machine) == line.size
        parts[f"traffic on the {axis} axis, {'within a node' if near else 'across nodes'}"] = (
            seconds
        )
    parts |= {"pipeline bubble": time.bubble, "optimizer": time.optimizer}
    yield from (f"{duration(seconds):>16}  {name}" for name, seconds in parts.items() if seconds)
    if time.hidden:
        yield f"{'-' + duration(time.hidden):>16}  of the traffic, which overlaps computation"


def notes(search: Search) -> Iterator[str]:
    if search.machine.device_type != "cpu":
        yield "GPU times are estimates until they are measured, as +measure=N does on the cluster"
    if keys := unmodelled(search.config):
        yield f"the estimates do not follow {listed(keys)}. Check them with +rehearse or +measure"


def why(search: Search, fit: Sequence[Estimate]) -> Iterator[str]:
    """What a run says of the layout that was chosen for it."""
    best = fit[0]
    yield from labelled("chose", layout_words(best.setting))
    rival = ""
    if len(fit) > 1:
        rival = (
            f" The next is {layout_words(fit[1].setting)}, at {human(fit[1].tokens_per_second)}."
        )
    yield from labelled(
        "why",
        f"it is the fastest that fits, at an estimated {human(best.tokens_per_second)} tokens/s in "
        f"{human_bytes(best.memory.peak)} of {human_bytes(search.machine.usable)} a rank.{rival} "
        f"Layouts: {searched(search, len(fit))}. Speeds: {search.machine.source}.",
    )
    for note in notes(search):
        yield from labelled("note", note)
