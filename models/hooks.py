"""Tells a module that someone else observes, so that no fast path goes round it."""

from torch import nn


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs more than its class's `forward`: a hook, or a wrapper on the instance."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)
