"""Layouts are first compared in fp32, where rounding cannot hide a fault."""

from dataclasses import replace

from meshmoe.trainer.config.job import Job


def in_fp32(job: Job) -> Job:
    """The same layout in fp32, without the kernels that take only low precision."""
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
