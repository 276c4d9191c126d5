"""meshmoe's Python API: docs/own-models.md. Each name is imported when it is first used."""

from typing import TYPE_CHECKING, Any

from meshmoe._imports import import_ours

if TYPE_CHECKING:
    from meshmoe._api import compose, load_model, train, verify
    from models.basic import RMSNorm
    from models.config import ModelConfig, Span
    from models.context import PassContext
    from models.decoder import Block, Decoder, make_attention
    from models.feed_forward import FeedForward
    from models.moe.layer import MoE
    from models.moe.router import Router
    from trainer.config.run import RunConfig
    from trainer.errors import UserError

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
    **dict.fromkeys(("Block", "Decoder", "make_attention"), "models.decoder"),
    **dict.fromkeys(("ModelConfig", "Span"), "models.config"),
    "FeedForward": "models.feed_forward",
    "MoE": "models.moe.layer",
    "PassContext": "models.context",
    "RMSNorm": "models.basic",
    "Router": "models.moe.router",
    "RunConfig": "trainer.config.run",
    "UserError": "trainer.errors",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'meshmoe' has no attribute '{name}'")
    return getattr(import_ours(_HOMES.get(name, "meshmoe._api")), name)
