"""Layouts are compared in fp32, where rounding cannot hide a fault."""

from dataclasses import replace

from trainer.config.run import RunConfig


def in_fp32(config: RunConfig) -> RunConfig:
    plan = replace(config.fsdp_plan, param_dtype="auto", reduce_dtype="fp32", output_dtype=None)
    kernels = replace(config.kernels, attention="torch")  # most take no fp32
    return replace(config, precision="fp32", fsdp_plan=plan, kernels=kernels)
