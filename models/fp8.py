"""The converter of `model.fc_type=fp8`. It acts on a model whose modules are already bound."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor, nn

from meshmoe.models.adapters import matrices_of
from meshmoe.models.block import Block
from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.kernels.fp8.cast import PLAIN, Dimension, Fp8Cast
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.layers.linear import Linear
from meshmoe.models.moe.layer import Experts
from meshmoe.models.vision.encoder import is_vision


class Shard(NamedTuple):
    """This rank's part of a weight's dimension that tensor parallelism shards."""

    offset: int
    size: int  # of the unsharded dimension
    all_reduce_max: Callable[[Tensor], Tensor]


# Takes a parameter's name and one of its last two dimensions, as -1 or -2.
ShardOf = Callable[[str, int], Shard | None]


def fp8_candidates(model: nn.Module) -> list[str]:
    """List the linear layers and the stacks of experts that may multiply in FP8."""
    return [name for name, one in model.named_modules() if matrices_of(one) and not is_vision(name)]


def dimension(cast: Fp8Cast, local: int, parts: int = 1, shard: Shard | None = None) -> Dimension:
    """Describe a dimension that has `local` elements here, in each of its parts."""
    if not cast.blockwise:
        return PLAIN if shard is None else Dimension(all_reduce_max=shard.all_reduce_max)
    if local % FP8_BLOCK == 0:
        return PLAIN
    return Dimension(parts) if shard is None else Dimension(parts, *shard)


def use_fp8(
    model: nn.Module, names: Iterable[str], cast: Fp8Cast, shard_of: ShardOf = lambda *_: None
) -> None:
    """Make these of the `fp8_candidates` multiply in FP8."""
    shared: dict[Fp8Matmul, Fp8Matmul] = {}  # layers can be fused only if they have one object

    def converted(module: Linear | Experts, parameter: str) -> Fp8Matmul:
        shape = model.get_parameter(parameter).shape
        parts = shape[1] if len(shape) == 4 else 1
        inputs = dimension(cast, shape[-1], 1, shard_of(parameter, -1))
        outputs = dimension(cast, shape[-2], parts, shard_of(parameter, -2))
        matmul = Fp8Matmul(module.matmul.deferred, cast, inputs, outputs)
        ends_mid_block = cast.blockwise and shape[-2] % FP8_BLOCK
        return matmul if ends_mid_block else shared.setdefault(matmul, matmul)

    for name in names:
        module = model.get_submodule(name)
        if isinstance(module, Linear):
            module.matmul = converted(module, f"{name}.weight")
        elif isinstance(module, Experts):
            module.out_matmul = converted(module, f"{name}.w_out")
            module.matmul = converted(module, f"{name}.w_in")
            module.dispatcher.send_in_fp8(cast)
    if not cast.is_emulated:
        _cast_in_producers(model, cast)


def _casts_locally(module: nn.Module | None, size: int) -> bool:
    """Return whether any layer in the module reads inputs of this size that a producer can cast."""
    return module is not None and any(
        isinstance(matmul := getattr(one, "matmul", None), Fp8Matmul)
        and matmul.cast.is_local(matmul.inputs, size)
        for one in module.modules()
    )


def _cast_in_producers(model: nn.Module, cast: Fp8Cast) -> None:
    for module in model.modules():
        if isinstance(module, FeedForward):
            if _casts_locally(module.down_proj, module.down_proj.weight.shape[1]):
                module.fp8 = cast
        elif isinstance(module, Block):
            readers = module.attention, module.ffn or module.moe
            for norm, reader in zip((module.attention_norm, module.ffn_norm), readers, strict=True):
                if norm is not None and _casts_locally(reader, len(norm.weight)):
                    norm.fp8 = cast
