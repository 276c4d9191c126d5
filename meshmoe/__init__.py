"""meshmoe's Python API: docs/own-models.md. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from meshmoe import _logging

if TYPE_CHECKING:
    from meshmoe._api import compose, load_model, train, verify
    from meshmoe.models.basic import RMSNorm
    from meshmoe.models.config import ModelConfig, Span
    from meshmoe.models.context import PassContext
    from meshmoe.models.decoder import Block, Decoder, make_attention
    from meshmoe.models.layers.feed_forward import FeedForward
    from meshmoe.models.moe.layer import MoE
    from meshmoe.models.moe.router import Router
    from meshmoe.trainer.config.run import RunConfig
    from meshmoe.trainer.errors import UserError

__all__ = [
    "Block",
    "Decoder",
    "FeedForward",
    "MoE",
    "ModelConfig",
    "PassContext",
    "RMSNorm",
    "Router",
    "RunConfig",
    "Span",
    "UserError",
    "compose",
    "load_model",
    "make_attention",
    "train",
    "verify",
]

_HOMES = {
    **dict.fromkeys(("Block", "Decoder", "make_attention"), "meshmoe.models.decoder"),
    **dict.fromkeys(("ModelConfig", "Span"), "meshmoe.models.config"),
    "FeedForward": "meshmoe.models.layers.feed_forward",
    "MoE": "meshmoe.models.moe.layer",
    "PassContext": "meshmoe.models.context",
    "RMSNorm": "meshmoe.models.basic",
    "Router": "meshmoe.models.moe.router",
    "RunConfig": "meshmoe.trainer.config.run",
    "UserError": "meshmoe.trainer.errors",
}

_logging.install_console_handler()


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'meshmoe' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES.get(name, "meshmoe._api")), name)
