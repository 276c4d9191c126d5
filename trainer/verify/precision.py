"""Converts a job to fp32, in which layouts are first compared: rounding cannot hide a bug there.

The command line imports this before any rank starts, so it does not import torch.
"""

from dataclasses import replace

from meshmoe.trainer.config.job import Job


def in_fp32(job: Job) -> Job:
    """Return the same layout in fp32, replacing the kernels that support only low precision.

    The optimizer's state keeps its dtype, as the reference rounds it in the same way.
    """
    if job.lowest_precision == "fp32":
        return job
    config, ep_plan = job.config, job.config.ep_plan
    if ep_plan.backend == "megablocks" and job.device_type != "cpu":
        dispatcher = "alltoall" if ep_plan.dispatcher == "megablocks" else ep_plan.dispatcher
        ep_plan = replace(ep_plan, backend="fused", dispatcher=dispatcher)
    plan = replace(config.fsdp_plan, param_dtype="auto", reduce_dtype="fp32", output_dtype=None)
    optimizer = replace(config.optimizer, master_dtype="fp32", reuse_fp32_param=False)
    kernels = replace(config.kernels, attention="torch", fp8="auto")
    if not optimizer.rounds:
        kernels = replace(kernels, optimizer="torch")
    sections = {"model": config.model.without_fp8(), "optimizer": optimizer, "kernels": kernels}
    config = replace(config, precision="fp32", fsdp_plan=plan, ep_plan=ep_plan, **sections)  # type: ignore[arg-type]
    return replace(job, config=config, precision="fp32")


def low_precision_name(job: Job) -> str:
    """Name the precision of the second comparison. It is fp32 if there is none."""
    return "fp8" if job.is_fp8 else job.lowest_precision
