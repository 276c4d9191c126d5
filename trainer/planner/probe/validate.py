"""Checks estimates against a traced step (`+rehearse`) or against real steps (`+measure`)."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import RankFailure
from meshmoe.trainer.checks.candidates import with_host_optimizer_kernel
from meshmoe.trainer.checks.requirements import check_patterns, hardware
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import to_plain, to_yaml
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.display import human, human_bytes, table
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.planner import report
from meshmoe.trainer.planner.cost.limits import unmodelled
from meshmoe.trainer.planner.cost.machine import COLLECTIVES, Machine
from meshmoe.trainer.planner.search.best_first import Estimate

if TYPE_CHECKING:  # it imports torch
    from meshmoe.trainer.planner.probe.measure import Measured

logger = logging.getLogger(__name__)


def job_of(estimate: Estimate) -> Job:
    """Return an estimate's job on the machine that was planned for, which need not be this one."""
    workload, machine = estimate.setting.workload, estimate.setting.workload.machine
    return Job(
        with_host_optimizer_kernel(estimate.applied(workload.config), machine.device_type),
        estimate.setting.layout,
        machine.device_type,
        machine.precision,
        steps=1,
        micro_batch_size=estimate.choice.micro_batch,
        separates_documents=workload.profile.document_length is not None,
        teacher=workload.profile.teacher,
        trains_on_images=workload.profile.images is not None,
    )


def _patches(images: Sequence[ImageRef]) -> int:
    return sum(math.prod(image.grid) for image in images)


def rehearsed(estimate: Estimate) -> dict[str, Any]:
    """Trace each distinct pipeline rank, and return the highest peak and the most bytes sent."""
    from meshmoe.trainer.planner.probe.rehearse import rehearse

    job, document_length = job_of(estimate), estimate.setting.workload.profile.document_length
    check_patterns(job.config)
    if job.layout.pipeline > 1 and (kind := job.config.objective.kind) != "lm":
        raise UserError(f"+rehearse cannot trace objective={kind} under a pipeline. Drop it.")
    # A user's layers may differ in ways that the meta model does not show.
    ranks = (
        range(job.layout.pipeline) if job.config.model.has_custom_code else estimate.setting.ranks
    )
    global_ranks = [rank * job.layout.stage for rank in ranks]
    if job.config.vision_plan.own_ranks:
        global_ranks.append(job.first_vision_rank)
    sampled = estimate.setting.workload.profile.images
    images, traces = max(sampled.steps, key=_patches) if sampled else (), []
    for rank in global_ranks:
        logger.info("Tracing rank %d of %d.", rank, job.world_size)
        traces.append(rehearse(job, rank, document_length, images))
    sent = max((one.sent for one in traces), key=lambda sizes: sizes.total())
    peak = max(one.peak for one in traces)
    return {"peak_memory_bytes": peak, "sent_bytes": sent.total(), "by_collective": dict(sent)}


def rehearsal_lines(estimate: Estimate, traced: dict[str, Any]) -> Iterator[str]:
    """Yield a table of the predicted and the traced figures, and what to know about it."""
    predicted, peak = estimate.sent_bytes, traced["peak_memory_bytes"]
    figures = [
        ("peak memory, with balanced routing", estimate.memory.balanced, peak),
        ("sent in a step", sum(predicted.values()), traced["sent_bytes"]),
    ]
    for kind in COLLECTIVES:
        if kind in predicted:
            figures.append(
                (f"of it by {kind}", predicted[kind], traced["by_collective"].get(kind, 0))
            )
    rows = [("predicted", "traced", "off by", "")]
    for name, estimated, actual in figures:
        error = f"{estimated / actual - 1:+.1%}" if actual else ""
        rows.append((human_bytes(estimated), human_bytes(actual), error, name))
    yield "rehearsal of 1"
    yield from (f"{'':7}{line}" for line in table(rows, "rrrl"))

    config, machine = estimate.setting.workload.config, estimate.setting.workload.machine
    untraced = "ep_plan.backend", "kernels.", "train.compile"
    if any(key.startswith(untraced) for key in unmodelled(config)):
        yield "note     it was traced with ep_plan.backend=fused and torch's kernels, not compiled"
    if estimate.setting.workload.profile.images is not None:
        yield "note     the trace has one step's images, and the prediction allows for larger ones"
    if config.fsdp_plan.cpu_offload or config.recompute_plan.kind == "offload":
        yield "note     the traced memory includes what is offloaded to the host"
    elif peak > machine.usable:
        yield f"warning: the traced step does not fit in {human_bytes(machine.usable)}"


def require_measurable(config: RunConfig, machine: Machine) -> None:
    """Refuse `+measure` unless this machine can start the ranks that the plan is for."""
    device_type, gpus, _ = hardware(config)
    if rank_from_environment() is not None:
        raise UserError("+measure starts each layout's ranks itself. Run it without a launcher.")
    too_few_gpus = gpus is not None and machine.per_node > gpus
    if device_type != machine.device_type or machine.nodes > 1 or too_few_gpus:
        here = f"{gpus} GPUs" if gpus else "no GPU in use"
        raise UserError(
            f"+measure runs on this one machine, with {here}, and the plan is for "
            f"{report.describe_nodes(machine)}. Use +rehearse=true, or cluster=local."
        )


def measured(
    estimates: list[Estimate], prepare_job: Callable[[RunConfig], Job]
) -> list[tuple[Estimate, "Measured"]]:
    """Run each layout, and return those that stayed within the memory, fastest first.

    `prepare_job` is a run's preflight check, which lies in a layer above the planner.
    """
    prepare_job(job_of(estimates[0]).config)  # what would refuse them all must make no folder
    parent, results = run_folder.create_new("_plan"), []
    logger.info("folder   %s", parent)
    for number, estimate in enumerate(estimates, 1):
        run_folder.create(str(folder := parent / str(number)))
        job = prepare_job(replace(job_of(estimate).config, run_dir=str(folder)))
        result = _measure_and_record(job, folder)
        if isinstance(result, str):
            outcome = f"failed: {result.splitlines()[0].removesuffix(' The rank held:')}"
        elif result.peak_memory_bytes > estimate.setting.workload.machine.memory:
            outcome = f"over the memory limit, at {human_bytes(result.peak_memory_bytes)}"
        else:
            outcome = f"{human(result.tokens_per_second)} tokens/s"
            results.append((estimate, result))
        logger.info("run %-4d %s: %s", number, report.describe_layouts(estimate), outcome)
    return sorted(results, key=lambda pair: -pair[1].tokens_per_second)


def _measure_and_record(job: Job, folder: Path) -> "Measured | str":
    """Return the job's measurement or its error, and write that to the folder with its config."""
    from meshmoe.trainer.engine.out_of_memory import require_host_memory
    from meshmoe.trainer.planner.probe.measure import measure

    result: Measured | str
    try:
        require_host_memory(job, job.world_size)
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
