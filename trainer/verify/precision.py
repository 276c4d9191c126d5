"""Converts a job to fp32, in which layouts are first compared: rounding cannot hide a bug there.

The command line imports this before any rank starts, so it does not import torch.
"""

from dataclasses import replace

from meshmoe.trainer.config.job import Job


def in_fp32(job: Job) -> Job:
    """Return the same layout in fp32, replacing the kernels that support only low precision."""
    if job.lowest_precision == "fp32":
        return job
    config, ep_plan = job.config, job.config.ep_plan
    if ep_plan.backend == "megablocks" and job.device_type != "cpu":
        dispatcher = "alltoall" if ep_plan.dispatcher == "megablocks" else ep_plan.dispatcher
        ep_plan = replace(ep_plan, backend="fused", dispatcher=dispatcher)
    plan = replace(config.fsdp_plan, param_dtype="auto", reduce_dtype="fp32", output_dtype=None)
    kernels = replace(config.kernels, attention="torch")
    config = replace(config, precision="fp32", fsdp_plan=plan, ep_plan=ep_plan, kernels=kernels)
    return replace(job, config=config, precision="fp32")
