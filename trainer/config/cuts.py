"""What the axes that share a sequence must divide in a model."""

from meshmoe.models.config import ModelConfig, divisors
from meshmoe.trainer.config.layout import KEYS, Sizes, require_multiple
from meshmoe.trainer.errors import UserError, listed


def require_heads(model: ModelConfig, tensor: int, ulysses: int) -> None:
    heads, groups = model.num_attention_heads, model.key_value_heads

    def fits(heads: int, groups: int, tensor: int, ulysses: int) -> bool:
        return not (
            heads % (tensor * ulysses)
            or heads % groups
            or max(groups, tensor) % min(groups, tensor)
        )

    if fits(heads, groups, tensor, ulysses):
        return
    has = f"model.num_attention_heads={heads} and model.num_query_groups={groups}"
    if fits(heads, groups, tensor, 1):
        key, size, sizes = KEYS["ulysses"], ulysses, divisors(heads // tensor)
        has += f", over {KEYS['tensor']}={tensor}" * (tensor > 1)
    else:
        key, size = KEYS["tensor"], tensor
        sizes = [n for n in divisors(heads) if fits(heads, groups, n, 1)]
    more = heads + -heads % (tensor * ulysses)
    near = min(
        (n for n in divisors(more) if fits(more, n, tensor, ulysses)), key=lambda n: abs(n - groups)
    )
    raise UserError(
        f"{key}={size} does not divide the heads: {has}.\nSet it to one of {listed(sizes)}, or use "
        f"model.num_attention_heads={more} model.num_query_groups={near} "
        f"model.head_dim={model.head_size}."
    )


def require_length(seq_length: int, sizes: Sizes) -> None:
    axes = [axis for axis in ("ring", "ulysses", "tensor") if getattr(sizes, axis) > 1]
    what = " and ".join(f"{KEYS[axis]}={getattr(sizes, axis)}" for axis in axes)
    what += " (a ring rank holds two pieces)" * (sizes.ring > 1)
    require_multiple("train.seq_length", seq_length, sizes.length_multiple, what)
