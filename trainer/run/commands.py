"""`train` and `verify`, from a config to a result. The commands and the Python API both call these.

torch is imported only on the ranks, so that a bad config is refused without waiting for it.
"""

import gc
import logging
import signal
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from meshmoe.launch.launcher import rank_from_environment, under_torchrun
from meshmoe.launch.rank import Rank
from meshmoe.trainer.checkpoint.history import continued_state
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.engine.ranks import preload_for_ranks, run_on_ranks
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.run.attempt import check_and_train
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.run.ramp import with_ramp_ahead
from meshmoe.trainer.run.world_size import min_world_size
from meshmoe.trainer.verify.precision import in_fp32, low_precision_name

if TYPE_CHECKING:
    import torch

    from meshmoe.trainer.run.driver import RunResult
    from meshmoe.trainer.verify.report import Report

logger = logging.getLogger(__name__)


def train(config: RunConfig) -> float | None:
    """Train, and return the final evaluation loss, or else the final training loss.

    After a stop signal the run saves a checkpoint, and this raises `SystemExit`.
    """
    ending = check_and_train(config)
    if ending.stop_signal:
        # A failing status keeps a script from running its next command on an unfinished run.
        # torchrun is the exception, as it would restart ranks that fail.
        is_quiet = under_torchrun() and not _lost_another_node(ending)
        raise SystemExit(0 if is_quiet else 128 + ending.stop_signal)
    return ending.loss


def _lost_another_node(ending: "RunResult") -> bool:
    """Return whether a SIGTERM to another node stopped the run. This one must then restart too."""
    rank = rank_from_environment()
    has_nodes = rank is not None and rank.local_size < rank.world_size
    is_bystander = ending.stop_signal == signal.SIGTERM and not ending.signalled
    return has_nodes and is_bystander and ending.unfinished_at is not None


def verify(config: RunConfig) -> bool:
    """Run a few steps in the config's layout and in one process, and return whether they agree."""
    if config.checkpoint.init_from or config.checkpoint.resume_from:  # verify reads no checkpoint
        lora = replace(config.lora, base_path=None)
        config = replace(config, model=config.model.without_source(), lora=lora)
    if settings := config.model.moe.layout_dependent_settings():
        raise UserError(
            f"verify has no reference for this run: with {' and '.join(settings)}, what is "
            "learnt depends on the layout by design. Verify the layout without that."
        )
    preload_for_ranks(min_world_size(config))
    job = prepare_job(config)
    job = replace(job, config=with_ramp_ahead(job.config, continued_state(config)))
    return run_on_ranks(partial(_verify_rank, job), job)


def _verify_rank(job: Job, rank: Rank) -> bool:
    from meshmoe.trainer.checks.selection import choose_kernels, try_kernels
    from meshmoe.trainer.parallel.world import init_distributed

    trials = try_kernels(job, rank)
    with init_distributed(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        report = verify_on_rank(choose_kernels(job, trials), device, rank.local_size)
        # Only rank 0 fails: if another did, the launcher could kill it before it has printed.
        return report.passed or rank.index != 0


def verify_on_rank(job: Job, device: "torch.device", local_ranks: int) -> "Report":
    """Compare in fp32 and, if that passes, in the run's low precision. This is a collective."""
    import torch

    from meshmoe.trainer.metrics.summary import rank_tables
    from meshmoe.trainer.parallel.world import broadcast_object
    from meshmoe.trainer.verify.compare import compare, with_short_ramp
    from meshmoe.trainer.verify.low_precision import compare_in_low_precision
    from meshmoe.trainer.verify.shrink import free_memory, shrink_to_fit

    is_first = torch.distributed.get_rank() == 0

    def log(*lines: str) -> None:
        if is_first:
            logger.info("\n".join(lines))

    job = with_short_ramp(job)
    # Rank 0 shrinks the model until the single-process reference fits beside the ranks.
    ranks_sharing_memory = local_ranks if device.type == "cpu" else 1
    shrunk = shrink_to_fit(job, free_memory(device), ranks_sharing_memory) if is_first else None
    job, changes = broadcast_object(shrunk)  # type: ignore[misc]

    log(_heading(job, device.type))
    vision_plan = job.config.vision_plan if job.config.model.vision else None
    log(*job.reasons, *job.kernel_lines, *rank_tables(job.layout, vision_plan))
    if ramp := job.config.train.batch_size_ramp:
        sizes = [*(size for _, size in ramp), job.config.train.global_batch_size]
        log(f"The ramp is shortened to a step each, of the batch sizes {listed(sizes)}.")
    if changes:
        log("This run does not fit in one process, so both sides are shrunk:")
        log(*(f"  {change}" for change in changes))
    report = compare(in_fp32(job), device)
    log("", *report.table())

    precision = low_precision_name(job)
    if report.passed and precision != "fp32":
        log(
            f"\nIn {precision}, with the run's kernels. The bounds follow the reference's rounding:"
        )
        if job.config.train.compile:
            torch.compiler.reset()  # or the fp32 graphs count towards the recompile limit
        gc.collect()
        report = compare_in_low_precision(job, device)
        log("", *report.table())
    log(report.verdict())
    return report


def _heading(job: Job, device_type: str) -> str:
    world_size, precision = job.world_size, low_precision_name(job)
    ranks = "1 rank" if world_size == 1 else f"{world_size} ranks"
    precisions = "fp32" if precision == "fp32" else f"fp32 and in {precision}"
    return f"verify: {ranks} on {device_type} against one process, in {precisions}"
