"""Lists the settings that change memory or time, and that the cost model takes for defaults."""

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import flatten, to_plain
from meshmoe.trainer.planner.search.choice import Recompute

_PREFIXES = (
    "model.moe.capacity_factor",
    "model.fp8.apply_modules",
    "train.compile",
    "kernels.",
    "ep_plan.apply_modules",
    "ep_plan.apply_efsdp_modules",
    "ep_plan.backend",
    "fsdp_plan.apply_modules",
    "fsdp_plan.ignored_modules",
    "fsdp_plan.hook_modules",
    "fsdp_plan.output_dtype",
    "fsdp_plan.cast_forward_inputs",
    "fsdp_plan.num_to_",
    "fsdp_plan.cpu_offload",
)
_MODELLED_KERNELS = {
    "ep_plan.backend": ["fused"],
    "kernels.fp8": ["torch", "emulated"],
    "kernels.optimizer": ["torch", "c", "triton"],
}


def unmodelled(config: RunConfig) -> list[str]:
    """Return the keys of this config that the estimates do not follow."""
    defaults = dict(flatten(to_plain(RunConfig())))
    keys = []
    for key, value in flatten(to_plain(config)):
        if key.startswith("tp_plan."):
            # One layer is traced for each kind, which misses a plan that picks layers by number.
            followed = not any(char.isdigit() for char in str(value))
        else:
            modelled = defaults.get(key), *_MODELLED_KERNELS.get(key, ["torch"])
            followed = not key.startswith(_PREFIXES) or value in modelled
        if not followed:
            keys.append(key)
    if not Recompute.describes(config.recompute_plan):
        keys.append("recompute_plan")
    return keys
