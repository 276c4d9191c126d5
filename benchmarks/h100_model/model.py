"""Adds the traced costs up to a modelled step, and formats its breakdown."""

from collections.abc import Sequence

from benchmarks.h100_model import costs
from benchmarks.h100_model.trace import HOST_SYNC, Cost, Parts, Table
from meshmoe.models.flops import flops_per_token
from meshmoe.trainer.checks.candidates import FP8, OPTIMIZER, with_settings
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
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
    """Return the default run with these overrides, or refuse one that the model does not cover."""
    typed = {word.partition("=")[0] for word in overrides}
    defaults = [word for word in RUN + TUNED if word.partition("=")[0] not in typed]
    config = App("train", [*defaults, *overrides]).config()
    tuned = {FP8: "torch"} if config.model.fc_type == "fp8" else {}
    tuned |= {OPTIMIZER: "triton"} if config.optimizer.rounds else {}
    job = prepare_job(with_settings(config, {k: v for k, v in tuned.items() if k not in typed}))
    config, layout = job.config, job.layout
    uncovered = {
        "a vision encoder": bool(config.model.vision),
        "train.compile": config.train.compile,
        "tensor, context or pipeline parallelism": layout.size("data") < layout.world_size,
        "several nodes": layout.size("expert_across") > 1,
        "a model with dense layers": len(config.model.moe_layers) < config.model.num_layers,
        "optimizer.cpu_offload": config.optimizer.cpu_offload > 0,
        "a precision other than bf16": job.precision != "bf16",
        "a backend that reads its loads": config.ep_plan.backend in ("reference", "megablocks"),
    }
    for name, used in uncovered.items():
        if used:
            raise UserError(f"The H100 model does not cover {name}.")
    return job


def _total(part: Table, *, excluding: Sequence[str] = (HOST_SYNC,)) -> Cost:
    rows = [cost for (kind, _), cost in part.items() if kind not in excluding]
    return Cost(*map(float, map(sum, zip(*rows, strict=True))))


def _of_kind(part: Table, kind: str) -> Cost:
    return _total({key: cost for key, cost in part.items() if key[0] == kind}, excluding=())


def figures(job: Job, parts: Parts) -> dict[str, float]:
    """Return the figures of a step. `launches` and `bytes` are per layer and micro-batch."""
    model, length = job.config.model, job.config.train.seq_length
    repeats = job.micro_batches * model.num_layers, job.micro_batches, model.num_layers, 1
    step = list(zip(repeats, parts, strict=True))
    seconds = sum(n * _total(part, excluding=[costs.HIDDEN]).seconds for n, part in step)
    tokens, layer = job.micro_batches * job.micro_batch_size * length, _total(parts.layer)
    return {
        "tflops": round(tokens * flops_per_token(model, length) / seconds / 1e12, 1),
        "launches": round(layer.launches),
        "bytes": round(layer.bytes),
        "host_syncs": round(sum(n * _of_kind(part, HOST_SYNC).launches for n, part in step)),
        "step_seconds": round(seconds, 2),
    }


def _row(kind: str, kernel: str, cost: Cost) -> list[str]:
    figures = cost.bytes / 1e9, cost.flops / 1e12, cost.seconds * 1e3
    return [kind, kernel[:64], f"{cost.launches:.0f}", *(f"{figure:.3f}" for figure in figures)]


def breakdown(parts: Parts) -> str:
    """Return a table for each part: each kind of work and then its kernels, the slowest first."""
    lines = []
    for title, part in zip(_TITLES, parts, strict=True):
        rows = [["kind", "kernel", "launches", "GB", "TFLOP", "ms"]]
        kinds = {kind: _of_kind(part, kind) for kind, _ in part}
        for kind in sorted(kinds, key=lambda kind: -kinds[kind].seconds):
            rows.append(_row(kind, "", kinds[kind]))
            kernels = {name: Cost(*cost) for (its, name), cost in part.items() if its == kind}
            for name in sorted(kernels, key=lambda name: -kernels[name].seconds):
                rows.append(_row("", name, kernels[name]))
        exposed = _total(part, excluding=[costs.HIDDEN]).seconds
        rows.append(_row("all", "without the hidden time", _total(part)._replace(seconds=exposed)))
        lines += ["", title, *table(rows, "llrrrr")]
    return "\n".join(lines)
