"""Refuses settings that need something which this machine lacks. Nothing falls back."""

import importlib.util
import os
import shutil

from trainer.config.job import Job
from trainer.errors import UserError


def require_tools(job: Job, *, launched: bool) -> None:
    config = job.config
    if config.ep_plan.backend == "megablocks":
        from trainer.parallel.dispatch.megablocks import require_megablocks

        require_megablocks(job.device_type, job.precisions)
    if config.ep_plan.backend == "triton":
        _require_triton(job)
    if config.train.compile and job.device_type == "cpu":
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
        if not any(map(shutil.which, compilers)):
            raise UserError(
                f"train.compile=true needs a C++ compiler on a CPU, and {' or '.join(compilers)} "
                "is not on the path. Install one, name it in CXX, or leave train.compile off."
            )
    if config.launch.max_restarts and launched:
        raise UserError(
            "launch.max_restarts is for ranks that meshmoe starts, and a launcher starts these. "
            "Use torchrun's --max-restarts, with a run_dir. Under SLURM, submit again."
        )
    if not config.profile.with_cpu and job.device_type == "cpu":
        raise UserError("profile.with_cpu=false leaves nothing to trace in a run on the CPU.")


def _require_triton(job: Job) -> None:
    setting, instead = "ep_plan.backend=triton", "or use ep_plan.backend=fused"
    if importlib.util.find_spec("triton") is None:
        raise UserError(f"{setting} needs Triton: pip install triton, {instead}.")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if job.device_type == "cpu" and not interpreted:
        raise UserError(f"{setting} needs a GPU. To rehearse, set TRITON_INTERPRET=1, {instead}.")
    if interpreted and "bf16" in job.precisions:
        raise UserError(
            f"Triton's interpreter multiplies bf16 wrongly. Add precision=fp32, {instead}."
        )
