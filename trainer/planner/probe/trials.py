"""Checks estimates against a trace, or against real steps."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import RankFailure
from meshmoe.trainer.checks.requirements import check_patterns, hardware
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import to_plain, to_yaml
from meshmoe.trainer.display import human, human_bytes
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.planner import report
from meshmoe.trainer.planner.cost.limits import unmodelled
from meshmoe.trainer.planner.cost.machine import COLLECTIVES, Machine
from meshmoe.trainer.planner.cost.traffic import sent_bytes
from meshmoe.trainer.planner.search.search import Estimate
from meshmoe.trainer.run.preflight import prepare_job

if TYPE_CHECKING:  # it imports torch
    from meshmoe.trainer.planner.probe.measure import Measured


def job_of(estimate: Estimate) -> Job:
    """On the machine that was planned for, which need not be this one."""
    shapes, machine = estimate.setting.shapes, estimate.setting.shapes.machine
    config = estimate.choice.applied(shapes.config, machine.world_size)
    device = machine.device_type, machine.precision
    micro_batch = estimate.choice.micro_batch
    return Job(config, estimate.setting.layout, *device, 1, micro_batch, shapes.separates_documents)


def rehearsed(estimate: Estimate) -> dict[str, Any]:
    """Of the fullest rank, and of the one that sends most."""
    from meshmoe.trainer.planner.probe.rehearse import rehearse

    check_patterns((job := job_of(estimate)).config)
    alike = not job.config.model.has_custom_code
    places = list(estimate.setting.ranks if alike else range(job.layout.pipeline))
    traces = []
    for place in places:
        where = f"rank {place * job.layout.stage} of {job.layout.world_size}"
        print(f"Tracing {where}.", file=sys.stderr, flush=True)
        traces.append(rehearse(job, place))
    sent = max((one.sent for one in traces), key=lambda sizes: sizes.total())
    peak = max(one.peak for one in traces)
    return {"peak_memory_bytes": peak, "sent_bytes": sent.total(), "by_collective": dict(sent)}


def rehearsal_lines(estimate: Estimate, traced: dict[str, Any]) -> Iterator[str]:
    predicted, sent = sent_bytes(estimate.setting), traced["by_collective"]
    pairs = {
        "peak memory, with balanced routing": (
            estimate.memory.balanced,
            traced["peak_memory_bytes"],
        ),
        "sent in a step": (sum(predicted.values()), traced["sent_bytes"]),
        **{
            f"  by {kind}": (predicted[kind], sent.get(kind, 0))
            for kind in COLLECTIVES
            if kind in predicted
        },
    }
    rows = [
        (
            human_bytes(ours),
            human_bytes(theirs),
            f"{ours / theirs - 1:+.1%}" if theirs else "",
            name,
        )
        for name, (ours, theirs) in pairs.items()
    ]
    yield "rehearsal of 1"
    yield from (
        f"{'':7}{line}" for line in report.table(("predicted", "traced", "off by", ""), rows)
    )
    config = estimate.setting.shapes.config
    named = (key for key in unmodelled(config) if key.startswith(("ep_plan.backend", "kernels.")))
    if any(named) or config.train.compile:
        yield "note     it was traced with ep_plan.backend=fused and torch's kernels, not compiled"
    if config.fsdp_plan.cpu_offload or config.recompute_plan.kind == "offload":
        yield "note     the traced memory includes what is offloaded to the host"
    elif traced["peak_memory_bytes"] > (usable := estimate.setting.shapes.machine.usable):
        yield f"warning: the traced step does not fit in {human_bytes(usable)}"


def require_here(config: RunConfig, machine: Machine) -> None:
    device_type, gpus, _ = hardware(config)
    if rank_from_environment() is not None:
        raise UserError("+measure starts each layout's ranks itself. Run it without a launcher.")
    if (
        device_type != machine.device_type
        or machine.nodes > 1
        or machine.per_node > (gpus or sys.maxsize)
    ):
        here = f"{gpus} GPUs" if gpus else "no GPU in use"
        raise UserError(
            f"+measure runs on this one machine, with {here}, and the plan is for "
            f"{report.describe_machine(machine).partition(',')[0]}. "
            "Use +rehearse=true, or cluster=local."
        )


def _measured_in(folder: Path, estimate: Estimate) -> "Measured | str":
    from meshmoe.trainer.engine.out_of_memory import require_host_memory
    from meshmoe.trainer.planner.probe.measure import measure

    job = prepare_job(replace(job_of(estimate).config, run_dir=str(run_folder.create(str(folder)))))
    result: Measured | str
    try:
        require_host_memory(job, job.layout.world_size)
        result = measure(job)
    except (RankFailure, UserError) as error:
        result = str(error)
    with writing_to(folder):
        config = to_yaml(to_plain(replace(job.resolved_config(), run_dir=None)))
        (folder / run_folder.CONFIG).write_text(config)
        if isinstance(result, str):
            (folder / "error.txt").write_text(f"{result}\n")
        else:
            (folder / "measured.json").write_text(f"{json.dumps(result._asdict())}\n")
    return result


def measured(estimates: list[Estimate]) -> list[tuple[Estimate, "Measured"]]:
    """Those that ran within the memory, the fastest first."""
    prepare_job(job_of(estimates[0]).config)  # what would refuse them all makes no folder
    parent, results = run_folder.create(None, "_plan"), []
    print(f"folder   {parent}", flush=True)
    for number, estimate in enumerate(estimates, 1):
        result = _measured_in(parent / str(number), estimate)
        if isinstance(result, str):
            outcome = f"failed: {result.splitlines()[0].removesuffix(' The rank held:')}"
        elif result.peak_memory_bytes > estimate.setting.shapes.machine.memory:
            outcome = f"over the memory limit, at {human_bytes(result.peak_memory_bytes)}"
        else:
            outcome = f"{human(result.tokens_per_second)} tokens/s"
            results.append((estimate, result))
        print(
            f"{f'run {number}':<8} {report.layout_words(estimate.setting)}: {outcome}", flush=True
        )
    return sorted(results, key=lambda pair: -pair[1].tokens_per_second)
