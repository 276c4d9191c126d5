"""The settings that change memory or time, and that the cost model takes for their defaults."""

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import flatten, to_plain
from meshmoe.trainer.planner.search.choice import Recompute

_KEYS = (
    *("model._target_", "model.moe.router._target_", "model.moe.capacity_factor"),
    *("train.freeze", "train.compile", "tp_plan."),
    *("ep_plan.apply_modules", "ep_plan.apply_efsdp_modules", "ep_plan.backend", "kernels."),
    *(f"fsdp_plan.{key}" for key in ("apply_modules", "ignored_modules", "hook_modules")),
    *(
        f"fsdp_plan.{key}"
        for key in ("output_dtype", "cast_forward_inputs", "num_to_", "cpu_offload")
    ),
)


def unmodelled(config: RunConfig) -> list[str]:
    usual = dict(flatten(to_plain(RunConfig())))
    plain = {f"kernels.{key}" for key, value in vars(config.kernels).items() if value == "torch"}
    if config.ep_plan.backend == "fused":
        plain.add("ep_plan.backend")
    given = (key for key, value in flatten(to_plain(config)) if value != usual.get(key))
    keys = [key for key in given if key.startswith(_KEYS) and key not in plain]
    plan = config.recompute_plan
    return keys + ["recompute_plan"] * (Recompute.of(plan).plan() != plan)
