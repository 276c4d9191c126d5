"""From overrides to a modelled step, and its breakdown. It runs on pretended GPUs."""

from collections.abc import Sequence

from benchmarks.h100_model import costs
from benchmarks.h100_model.trace import HOST_SYNC, Cost, Parts, Table
from meshmoe.models.flops import flops_per_token
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.preflight import prepare_job

RUN = [
    "model=qwen3_30b_a3b",
    "parallel=ep8_fsdp",
    "recompute_plan=full",
    "parallel.keep_weights_gathered=false",
    "train.seq_length=4096",
    "train.global_batch_size=512",
    "train.micro_batch_size=4",
]
# What `auto` chooses if the tuned kernels are right and the fastest.
TUNED = [
    "ep_plan.backend=triton",
    *(f"kernels.{name}=triton" for name in ("norm", "rope", "router", "permute", "loss")),
]
_TITLES = (
    "a layer, a micro-batch",
    "the embedding, head and loss, a micro-batch",
    "a layer, once a step",
    "the rest, once a step",
)


def modelled_job(overrides: Sequence[str]) -> Job:
    typed = {word.partition("=")[0] for word in overrides}
    defaults = [word for word in RUN + TUNED if word.partition("=")[0] not in typed]
    job = prepare_job(App("train", [*defaults, *overrides]).config())
    config, layout = job.config, job.layout
    uncovered = {
        "train.compile": config.train.compile,
        "tensor, context or pipeline parallelism": layout.size("data") < layout.world_size,
        "a model with dense layers": len(config.model.moe_layers) < config.model.num_layers,
        "a precision other than bf16": job.precision != "bf16",
        "a backend that reads its loads": config.ep_plan.backend in ("reference", "megablocks"),
    }
    for name, used in uncovered.items():
        if used:
            raise UserError(f"The H100 model does not cover {name}.")
    return job


def _total(table: Table, *, but: Sequence[str] = (HOST_SYNC,)) -> Cost:
    rows = [cost for (kind, _), cost in table.items() if kind not in but]
    return Cost(*map(float, map(sum, zip(*rows, strict=True))))


def _of_kind(table: Table, kind: str) -> Cost:
    return _total({key: cost for key, cost in table.items() if key[0] == kind}, but=())


def figures(job: Job, parts: Parts) -> dict[str, float]:
    """`launches` and `bytes` are of a layer and micro-batch, and the others of a step."""
    model, length = job.config.model, job.config.train.seq_length
    repeats = job.micro_batches * model.num_layers, job.micro_batches, model.num_layers, 1
    step = list(zip(repeats, parts, strict=True))
    seconds = sum(n * _total(part, but=[costs.HIDDEN]).seconds for n, part in step)
    tokens, layer = job.micro_batches * job.micro_batch_size * length, _total(parts.layer)
    return {
        "tflops": round(tokens * flops_per_token(model, length) / seconds / 1e12, 1),
        "launches": round(layer.launches),
        "bytes": round(layer.bytes),
        "host_syncs": round(sum(n * _of_kind(part, HOST_SYNC).launches for n, part in step)),
        "step_seconds": round(seconds, 2),
    }


def _line(name: str, cost: Cost) -> str:
    sizes = f"{cost.bytes / 1e9:8.3f}{cost.flops / 1e12:8.3f}{cost.seconds * 1e3:9.3f}"
    return f"{name[:66]:66}{cost.launches:9.0f}{sizes}"


def breakdown(parts: Parts) -> str:
    """A table for each part: each kind of work, and under it each kernel, the slowest first."""
    lines = []
    for title, table in zip(_TITLES, parts, strict=True):
        lines.append(f"\n{title:66}{'launches':>9}{'GB':>8}{'TFLOP':>8}{'ms':>9}")
        kinds = {kind: _of_kind(table, kind) for kind, _ in table}
        for kind in sorted(kinds, key=lambda kind: -kinds[kind].seconds):
            lines.append(_line(f"  {kind}", kinds[kind]))
            kernels = {name: Cost(*cost) for (its, name), cost in table.items() if its == kind}
            for name in sorted(kernels, key=lambda name: -kernels[name].seconds):
                lines.append(_line(f"    {name}", kernels[name]))
        exposed = _total(table, but=[costs.HIDDEN]).seconds
        lines.append(
            _line("  all, without the hidden time", _total(table)._replace(seconds=exposed))
        )
    return "\n".join(lines)
