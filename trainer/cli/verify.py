"""`meshmoe verify`"""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.engine.ranks import expect_ranks, run_on_ranks
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.preflight import least_world_size, prepare_job
from meshmoe.trainer.verify.precision import in_fp32


def main(argv: Sequence[str]) -> int:
    app = App("verify", argv)
    if app.show():
        return 0
    return 0 if verify(app.config()) else 1


def verify(config: RunConfig) -> bool:
    if config.checkpoint.init_from or config.checkpoint.resume_from:  # it reads no checkpoint
        config = replace(config, model=config.model.without_source())
    if settings := config.model.moe.layout_dependent_settings():
        raise UserError(
            f"verify has nothing to hold this run to: with {' and '.join(settings)}, what is "
            "learnt depends on the layout by design. Verify the layout without that."
        )
    expect_ranks(least_world_size(config))
    job = prepare_job(config)
    return run_on_ranks(partial(_verify_rank, job), job)


def _verify_rank(job: Job, rank: Rank) -> bool:
    import torch

    from meshmoe.trainer.checks.selection import choose_kernels
    from meshmoe.trainer.checks.trials import try_kernels
    from meshmoe.trainer.metrics.summary import rank_tables
    from meshmoe.trainer.parallel.world import from_first_rank, joined
    from meshmoe.trainer.verify.compare import compare
    from meshmoe.trainer.verify.low_precision import compare_in_low_precision
    from meshmoe.trainer.verify.shrink import free_memory, shrink_to_fit

    def say(*lines: str) -> None:
        if rank.index == 0:
            print(*lines, sep="\n", flush=True)

    trials = try_kernels(job, rank)
    with joined(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        job = choose_kernels(job, trials)
        sharers = rank.local_size if device.type == "cpu" else 1
        job, changes = from_first_rank(
            shrink_to_fit(job, free_memory(device), sharers) if rank.index == 0 else None
        )  # type: ignore[misc]
        ranks, low = job.layout.world_size, job.lowest_precision
        against = f"against one process, in {'fp32' if low == 'fp32' else f'fp32 and in {low}'}"
        say(f"verify: {ranks} rank{'s' * (ranks > 1)} on {device.type} {against}")
        say(*job.reasons, *job.kernel_lines, *rank_tables(job.layout))
        if changes:
            say("One process cannot hold this run, so both sides are shrunk:")
            say(*(f"  {change}" for change in changes))
        report = compare(in_fp32(job), device)
        say("", *report.table())
        if report.passed and low != "fp32":
            say(
                "", f"In {low}, with the run's kernels. The bounds follow the reference's rounding:"
            )
            if job.config.train.compile:
                torch.compiler.reset()  # or the fp32 graphs count towards the limit on recompiles
            gc.collect()
            report = compare_in_low_precision(job, device)
            say("", *report.table())
        say(report.verdict())
        # Under a launcher only rank 0 fails: the others' exit could cut its report short.
        return report.passed or rank.index != 0
