"""Detects hooks on a module, which a fused kernel or recompute must not bypass."""

from torch import nn


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs more than its class's `forward`: a hook, or a wrapper on the instance."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)
