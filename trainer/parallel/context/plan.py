"""Refuses to shard a sequence over ranks where a module would then miss tokens that it needs."""

from collections.abc import Mapping

from torch import nn

from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.module import style_of
from meshmoe.models.protocol import custom_class_name, find_token_mixing
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.tensor.plan import TensorSelection, runs_on_token_shard

# The probe's verdicts, as the planner asks about many layouts of one model.
_faults: dict[str, str | None] = {}


def _settings(config: RunConfig, *axes: str) -> str:
    sizes = {axis: getattr(config.parallel.sizes, axis) for axis in axes}
    return " and ".join(f"{KEYS[axis]}={size}" for axis, size in sizes.items() if size > 1)


def require_context_styles(modules: Mapping[str, nn.Module], config: RunConfig) -> None:
    """Refuse Ulysses and ring attention for a module whose context style does not allow them."""
    if ring := _settings(config, "ring"):
        for name, module in modules.items():
            if style_of(module).context == "heads":
                raise UserError(
                    f"{name} is recurrent, and cannot follow the order in which {ring} shards a "
                    f"sequence. For long context, use {KEYS['ulysses']}."
                )
    if settings := _settings(config, "ulysses", "ring"):
        for name, module in modules.items():
            if style_of(module).context is None:
                raise UserError(
                    f"{name} mixes tokens and needs the full sequence, which {settings} would "
                    "shard. Use 1 there. The other axes work with it."
                )


def require_tokenwise(model: Decoder, config: RunConfig, tensor: TensorSelection) -> None:
    """Refuse a user's module that would get a shard of the sequence and mixes tokens unstated."""
    if not config.model.has_custom_code:
        return
    inside, context_settings = [""], _settings(config, "ulysses", "ring")
    if settings := context_settings:
        remedy = "Use 1 there"
    elif tensor.sequence:
        settings = f"{_settings(config, 'tensor')} with sequence parallelism"
        remedy = "Set parallel.sequence_parallel=false"
    elif settings := _settings(config, "tensor"):
        modules = model.named_modules()
        inside = [name for name, module in modules if runs_on_token_shard(name, module, tensor)]
        remedy = "Use 1 there"
    else:
        return
    arguments = config.model, config.train.seq_length, inside
    if (key := repr((arguments, bool(context_settings)))) not in _faults:
        _faults[key] = find_token_mixing(*arguments, context_parallel=bool(context_settings))
    if (fault := _faults[key]) is not None:
        raise UserError(
            f"In {custom_class_name(config.model)}, {fault}: it seems to mix tokens, count "
            f"positions itself or draw random numbers. {settings} would give it only one rank's "
            f"tokens.\n{remedy}, or see docs/own-models.md#modules-that-mix-tokens."
        )
