"""Lists the kernels that implement each operation, and what each kernel needs in order to run.

An operation is identified by the config key that selects its kernel, such as `kernels.norm`.
"""

import importlib.util
import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from typing import get_args, get_type_hints

from meshmoe.models.config import KernelsConfig
from meshmoe.trainer.config.plans import EpPlanConfig
from meshmoe.trainer.config.run import RunConfig

BACKEND, FP8, OPTIMIZER = "ep_plan.backend", "kernels.fp8", "kernels.optimizer"

_TYPES = {BACKEND: get_type_hints(EpPlanConfig)["backend"]} | {
    f"kernels.{name}": kind for name, kind in get_type_hints(KernelsConfig).items()
}
KERNELS = {key: [one for one in get_args(kind) if one != "auto"] for key, kind in _TYPES.items()}


def default_kernel(key: str) -> str:
    """Return the kernel that needs only torch, which is what `auto` means on a CPU."""
    return {BACKEND: "fused", FP8: "emulated"}.get(key, "torch")


def settings(config: RunConfig) -> dict[str, str]:
    """Return the value of every kernel key in the config."""
    kernels = {f"kernels.{name}": value for name, value in vars(config.kernels).items()}
    return {BACKEND: config.ep_plan.backend, **kernels}


def with_settings(config: RunConfig, chosen: dict[str, str]) -> RunConfig:
    """Return the config with the kernel keys in `chosen` replaced."""
    values = settings(config) | chosen
    plan = replace(config.ep_plan, backend=values.pop(BACKEND))  # type: ignore[arg-type]
    kernels = KernelsConfig(**{key.removeprefix("kernels."): v for key, v in values.items()})  # type: ignore[arg-type]
    return replace(config, ep_plan=plan, kernels=kernels)


def with_default_kernels(config: RunConfig) -> RunConfig:
    """Replace every `auto` with the key's default kernel, without a trial."""
    auto_keys = (key for key, value in settings(config).items() if value == "auto")
    return with_settings(config, {key: default_kernel(key) for key in auto_keys})


def updates_on_host(config: RunConfig, device_type: str) -> bool:
    """Return whether the optimizer's kernel runs on the CPU."""
    return device_type == "cpu" or config.fsdp_plan.cpu_offload


def with_host_optimizer_kernel(config: RunConfig, device_type: str) -> RunConfig:
    """Resolve `kernels.optimizer=auto` for an update on the CPU: to `c`, if that can be built."""
    is_open = config.optimizer.rounds and config.kernels.optimizer == "auto"
    if not (is_open and updates_on_host(config, device_type)):
        return config
    return with_settings(config, {OPTIMIZER: "torch" if obstacle("c", "cpu", []) else "c"})


def missing_compiler() -> str | None:
    """Return the names of the C++ compilers that torch.compile looks for, if none is there."""
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return None if any(map(shutil.which, compilers)) else " or ".join(compilers)


def obstacle(kernel: str, device_type: str, precisions: Collection[str]) -> str | None:
    """Return why this kernel cannot run here, in words that follow its name, or None if it can."""
    on_cpu, interpreted = device_type == "cpu", os.environ.get("TRITON_INTERPRET") == "1"
    if kernel == "megablocks":
        return _megablocks_obstacle(device_type, precisions)
    if kernel == "c":
        return _c_obstacle() if on_cpu else "runs only on a CPU"
    if kernel == "fla":
        if importlib.util.find_spec("fla") is None:
            return "needs flash-linear-attention: pip install fla-core"
        return "needs a GPU" if on_cpu else None
    if kernel in KERNELS["kernels.attention"] and kernel != "torch":
        return "needs a GPU" if on_cpu else None  # the device itself decides the rest
    if kernel == "compiled" and on_cpu:
        missing = missing_compiler()
        return missing and f"needs a C++ compiler on a CPU, and {missing} is not on the path"
    if kernel != "compiled" and not kernel.startswith("triton"):
        return None
    if importlib.util.find_spec("triton") is None:
        return "needs Triton: pip install triton"
    if on_cpu and not interpreted:
        return "needs a GPU. To rehearse, set TRITON_INTERPRET=1"
    if interpreted and kernel != "compiled" and "bf16" in precisions:
        from meshmoe.trainer.checks.interpreter import multiplies_bf16

        if not multiplies_bf16():
            return "cannot run: Triton's interpreter multiplies bf16 wrongly. Add precision=fp32"
    return None


def key_obstacle(
    key: str, kernel: str, device_type: str, precisions: Collection[str]
) -> str | None:
    """Do the same for a kernel of this key. Both of FP8's need Triton, for their casts."""
    if key == OPTIMIZER:
        precisions = ["bf16"]  # which it stores
    if key != FP8 or kernel in ("auto", "emulated"):
        return obstacle(kernel, device_type, precisions)
    if reason := obstacle("triton", device_type, ["bf16"]):
        return reason
    return None if set(precisions) == {"bf16"} else "needs bf16"


def _c_obstacle() -> str | None:
    from meshmoe.trainer.optim.kernels.c import build_failure

    failure = build_failure()
    return failure and f"cannot be built ({failure}). Name a C compiler in CC"


def _megablocks_obstacle(device_type: str, precisions: Collection[str]) -> str | None:
    """Check MegaBlocks without importing it: its extension may not match this torch."""
    if importlib.util.find_spec("megablocks") is None:
        return "is not installed"
    if device_type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "needs a GPU"
    return None if set(precisions) == {"bf16"} else "needs bf16"
