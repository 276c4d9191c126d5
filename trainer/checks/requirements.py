"""Preflight checks: refuses settings that need something that this machine or the model lacks.

Nothing falls back silently. torch is imported inside the functions, so that `--help` and config
errors do not wait for it.
"""

from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer.checks.candidates import (
    OPTIMIZER,
    key_obstacle,
    missing_compiler,
    settings,
    updates_on_host,
)
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError


def hardware(config: RunConfig) -> tuple[DeviceType, int | None, Precision]:
    """Return the device type, the number of visible GPUs (None on a CPU), and the precision."""
    import torch

    from meshmoe.trainer import compat

    compat.require_supported_torch()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "cuda" and not gpus:
        cause = "no GPU is visible" if torch.version.cuda else "it is a build without CUDA"
        raise UserError(
            f"device=cuda, but torch {torch.__version__} has no GPU: {cause}. "
            "Use device=cpu or device=auto."
        )
    device_type: DeviceType = "cuda" if gpus and config.device != "cpu" else "cpu"
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if compat.has_native_bf16(device_type) else "fp32"
    return device_type, None if device_type == "cpu" else gpus, precision


def check_patterns(config: RunConfig) -> None:
    """Build the model on the meta device, and check its `_target_`s and the plans' patterns."""
    from meshmoe.models.protocol import require_protocol
    from meshmoe.models.targets import TargetError
    from meshmoe.trainer.optim.optimizer import select_no_decay
    from meshmoe.trainer.parallel.blueprint import Blueprint
    from meshmoe.trainer.parallel.context.plan import require_tokenwise
    from meshmoe.trainer.parallel.plans import select_modules

    try:
        model = Blueprint(config).unsharded
        if config.model.has_custom_code:
            require_protocol(model)
    except TargetError as error:
        raise UserError(str(error)) from None
    if (kind := config.objective.kind) != "lm" and not model.has_standard_ends():
        raise UserError(
            f"objective={kind} runs inside meshmoe's head, and {config.model._target_} has a head "
            "or a `forward` of its own. Use objective=lm."
        )
    require_tokenwise(model, config, select_modules(model, config).tensor)
    select_no_decay(model, config.optimizer)


def require_tools(job: Job, *, launched: bool) -> None:
    """Refuse a job whose kernels, compiler, launcher or profiler settings cannot work here.

    `launched` says that an external launcher, such as torchrun, started the ranks.
    """
    config = job.config
    if config.ep_plan.backend == "megablocks":
        from meshmoe.trainer.parallel.expert.megablocks import require_megablocks

        require_megablocks(job.device_type, job.precisions)
    _require_kernels(job)
    if config.train.compile and job.device_type == "cpu" and (missing := missing_compiler()):
        raise UserError(
            f"train.compile=true needs a C++ compiler on a CPU, and {missing} is not on the path. "
            "Install one, name it in CXX, or leave train.compile off."
        )
    if config.launch.max_restarts and launched:
        raise UserError(
            "launch.max_restarts is for ranks that meshmoe starts, and a launcher starts these. "
            "Use torchrun's --max-restarts, with a run_dir. Under SLURM, submit again."
        )
    if not config.profile.with_cpu and job.device_type == "cpu":
        raise UserError("profile.with_cpu=false leaves nothing to trace in a run on the CPU.")


def _require_kernels(job: Job) -> None:
    """Refuse a kernel that the config names and that cannot run. `auto` just skips it."""
    for key, kernel in settings(job.config).items():
        if kernel == "megablocks":  # `require_megablocks` has given its own advice
            continue
        on_host = key == OPTIMIZER and updates_on_host(job.config, job.device_type)
        device_type = "cpu" if on_host else job.device_type
        if reason := key_obstacle(key, kernel, device_type, job.precisions):
            raise UserError(f"{key}={kernel} {reason}, or use {key}=auto.")
