"""Train Mixture-of-Experts language models in any parallel layout.

    config = meshmoe.compose("parallel=ep2_fsdp", "train.steps=20", "run_dir=runs/api")
    loss = meshmoe.train(config)
    model = meshmoe.load_model("runs/api")

The names in `__all__` are the public API, which docs/python-api.md describes. Each is imported
when it is first used, so `import meshmoe` does not import torch. The subpackages `trainer`,
`models` and `launch` are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from meshmoe import _logging

if TYPE_CHECKING:
    from meshmoe import shards
    from meshmoe._api import compose, load_model, train, verify
    from meshmoe.models.attention.mixer import TokenMixer
    from meshmoe.models.block import Block, make_attention
    from meshmoe.models.config import ModelConfig, Span
    from meshmoe.models.context import PassContext
    from meshmoe.models.decoder import Decoder
    from meshmoe.models.layers.feed_forward import FeedForward
    from meshmoe.models.layers.norms import RMSNorm
    from meshmoe.models.moe.layer import MoE
    from meshmoe.models.moe.router import Router
    from meshmoe.trainer.config.run import RunConfig
    from meshmoe.trainer.engine.callback import Callback, RunContext
    from meshmoe.trainer.errors import UserError

__all__ = [
    "Block",
    "Callback",
    "Decoder",
    "FeedForward",
    "MoE",
    "ModelConfig",
    "PassContext",
    "RMSNorm",
    "Router",
    "RunConfig",
    "RunContext",
    "Span",
    "TokenMixer",
    "UserError",
    "compose",
    "load_model",
    "make_attention",
    "shards",
    "train",
    "verify",
]

_DEFINED_IN = {
    "Block": "meshmoe.models.block",
    "Callback": "meshmoe.trainer.engine.callback",
    "Decoder": "meshmoe.models.decoder",
    "FeedForward": "meshmoe.models.layers.feed_forward",
    "MoE": "meshmoe.models.moe.layer",
    "ModelConfig": "meshmoe.models.config",
    "PassContext": "meshmoe.models.context",
    "RMSNorm": "meshmoe.models.layers.norms",
    "Router": "meshmoe.models.moe.router",
    "RunConfig": "meshmoe.trainer.config.run",
    "RunContext": "meshmoe.trainer.engine.callback",
    "Span": "meshmoe.models.config",
    "TokenMixer": "meshmoe.models.attention.mixer",
    "UserError": "meshmoe.trainer.errors",
    "compose": "meshmoe._api",
    "load_model": "meshmoe._api",
    "make_attention": "meshmoe.models.block",
    "train": "meshmoe._api",
    "verify": "meshmoe._api",
}

_logging.install_console_handler()


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> Any:
    if name == "shards":
        return importlib.import_module("meshmoe.shards")
    if name not in _DEFINED_IN:
        raise AttributeError(f"module 'meshmoe' has no attribute '{name}'")
    return getattr(importlib.import_module(_DEFINED_IN[name]), name)
