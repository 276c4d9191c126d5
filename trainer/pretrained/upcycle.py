"""Initialises a MoE from a dense model, so that it starts by computing the same function.

In sparse upcycling (Komatsuzaki et al., 2023), each expert starts as a copy of its layer's dense
MLP. The routing weights sum to 1, so the choice of experts makes no difference at first.

Experts may also be narrower than the MLP by a factor G, the granularity. Each G consecutive
experts then hold the G slices of one copy, and their router rows start equal, so that a token
selects complete copies (the "virtual groups" of He et al., 2024). A slice gets 1 / G of its
copy's routing weight, so its down projection is multiplied by G.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig, MoEConfig
from meshmoe.models.layers.module import ParameterSpec
from meshmoe.models.layers.parameters import initialise_shard
from meshmoe.trainer.config.layout import require_divides
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.source import Shape, WeightSource, saved_shapes

_MOE_TENSOR = re.compile(r"(?P<layer>layers\.\d+)\.moe\.(?P<name>.*)")
_ROUTER, _SHARED_DOWN = "router.weight", "shared.down_proj.weight"
# A MoE layer's other tensors keep their usual initialisation.
_PROVIDED = _ROUTER, _SHARED_DOWN, "experts.w_in", "experts.w_out"


def dense_config(model: ModelConfig) -> ModelConfig:
    """Return the config of the dense model from which `model` is upcycled."""
    moe = MoEConfig(num_experts=0, gated=model.moe.gated, activation=model.moe.activation)
    width = model.dense_width
    return replace(model, upcycle=False, moe=moe, ffn_hidden_size=width, expansion_ratio=None)


def granularity(model: ModelConfig) -> int:
    """Return G, the number of experts that hold one copy of a dense MLP, or refuse the sizes."""
    key, width = "model.moe.ffn_hidden_size", model.dense_width
    require_divides(key, model.expert_width, f"the dense layers' width, {width}", width)
    count = width // model.expert_width
    if model.moe.num_experts % count:
        raise UserError(
            f"model.moe.num_experts={model.moe.num_experts} must be a multiple of {count}: "
            f"{key}={model.expert_width} splits a dense layer into {count} experts."
        )
    return count


def upcycling_notes(model: ModelConfig) -> Iterator[str]:
    """Describe the upcycling for the run's summary, with any setting that changes the function."""
    moe, count = model.moe, granularity(model)
    copies = f"{moe.num_experts // count} copies of the dense layer"
    if count > 1:
        copies += f", split in {count}"
    new = "routers and shared experts" if moe.num_shared_experts else "routers"
    yield f"experts start as {copies}; {new} are new"

    needed = []
    if moe.top_k % count:
        needed.append(f"model.moe.top_k a multiple of {count}")
    if not moe.renormalizes:
        needed.append("model.moe.router.renormalize=true")
    if moe.router.scale != 1:
        needed.append("model.moe.router.scale=1")
    if moe.router.sparsemixer:
        needed.append("model.moe.router.sparsemixer=false")
    if needed:
        yield f"it would start at the dense model's loss only with {' and '.join(needed)}"


def _is_provided(name: str, dense: WeightSource) -> bool:
    """A new MTP layer, which the dense model lacks, keeps its usual initialisation too."""
    if (match := _MOE_TENSOR.fullmatch(name)) is None:
        return name in dense.shapes
    return match["name"] in _PROVIDED and f"{match['layer']}.ffn.up_proj.weight" in dense.shapes


class UpcycledSource:
    """Wraps the source of a dense model, and presents it as the weights of the MoE `model`."""

    def __init__(self, dense: WeightSource, model: ModelConfig, seed: int) -> None:
        self._dense, self._model, self._seed = dense, model, seed
        self._granularity = granularity(model)
        self.shapes = {
            name: shape
            for name, shape in saved_shapes(meta_model(model.without_custom_code())).items()
            if _is_provided(name, dense)
        }

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        if (match := _MOE_TENSOR.fullmatch(name)) is None:
            self._dense.read(name, target, offsets)
        elif match["name"] == _SHARED_DOWN:
            target.zero_()  # so that the shared experts add nothing yet
        elif match["name"] == _ROUTER:
            self._init_router(name, target, offsets)
        else:
            for local in range(len(target)):
                if local < self._granularity:
                    expert = offsets[0] + local
                    self._read_expert(match["layer"], expert, target[local], offsets[1:])
                else:  # the slices repeat, so each is read from disk once
                    target[local] = target[local - self._granularity]

    def _read_expert(self, layer: str, expert: int, target: Tensor, offsets: Shape) -> None:
        """Fill one expert's shard of `w_out` [H, W], or of `w_in` [gate and up, W, H]."""
        start = expert % self._granularity * self._model.expert_width  # in the dense width
        row, column = offsets[-2:]
        if target.ndim == 2:
            self._dense.read(f"{layer}.ffn.down_proj.weight", target, (row, start + column))
            target *= self._granularity
            return
        projections = ("gate", "up") if self._model.moe.gated else ("up",)
        for matrix, projection in zip(target, projections[offsets[0] :], strict=False):
            self._dense.read(f"{layer}.ffn.{projection}_proj.weight", matrix, (start + row, column))

    def _init_router(self, name: str, target: Tensor, offsets: Shape) -> None:
        """Draw one random row for each copy of the MLP, which all of its G experts get."""
        spec = ParameterSpec(("choice", "hidden"))
        for local in range(len(target)):
            copy = (offsets[0] + local) // self._granularity
            initialise_shard(
                target[local : local + 1],
                name,
                spec,
                shape=self.shapes[name],
                offsets=(copy, offsets[1]),
                seed=self._seed,
                std=self._model.init_std,
            )
