"""A dense model's weights, as those of an MoE that starts by computing the same.

Experts narrower than the dense layer hold its G slices in turn, so each G neighbours make one copy.
Their router rows start equal, so a token takes whole copies. A slice then gets 1 / G of its copy's
routing weight, and its output is made G times as large.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from meshmoe.models.build import skeleton
from meshmoe.models.config import ModelConfig, MoEConfig
from meshmoe.models.layers.parameters import ParameterSpec, fill_slice
from meshmoe.trainer.config.layout import require_divides
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.source import Shape, Source, shapes_of

_NEW = re.compile(r"(layers\.\d+)\.moe\.(.*)")
_ROUTER, _SHARED_OUT = "router.weight", "shared.down_proj.weight"


def dense_form(model: ModelConfig) -> ModelConfig:
    moe = MoEConfig(num_experts=0, gated=model.moe.gated, activation=model.moe.activation)
    width = model.dense_width
    return replace(model, upcycle=False, moe=moe, ffn_hidden_size=width, expansion_ratio=None)


def slices(model: ModelConfig) -> int:
    key, width = "model.moe.ffn_hidden_size", model.dense_width
    require_divides(key, model.expert_width, f"the dense layers' width, {width}", width)
    if model.moe.num_experts % (count := width // model.expert_width):
        raise UserError(
            f"model.moe.num_experts={model.moe.num_experts} must be a multiple of {count}: "
            f"{key}={model.expert_width} cuts a dense layer into {count} experts."
        )
    return count


def upcycling_notes(model: ModelConfig) -> Iterator[str]:
    moe, count = model.moe, slices(model)
    cut = f", cut in {count}" * (count > 1)
    new = "routers and shared experts" if moe.num_shared_experts else "routers"
    copies = moe.num_experts // count
    yield f"experts start as {copies} copies of the dense layer{cut}; {new} are new"
    wanted = {
        f"model.moe.top_k a multiple of {count}": moe.top_k % count,
        "model.moe.router.renormalize=true": not moe.renormalizes,
        "model.moe.router.scale=1": moe.router.scale != 1,
    }
    if unmet := [setting for setting, differs in wanted.items() if differs]:
        yield f"it would start at the dense model's loss only with {' and '.join(unmet)}"


class Upcycled:
    def __init__(self, dense: Source, model: ModelConfig, seed: int) -> None:
        self._dense, self._model, self._seed, self._slices = dense, model, seed, slices(model)
        made = _ROUTER, _SHARED_OUT, "experts.w_in", "experts.w_out"
        self.shapes = {
            name: shape
            for name, shape in shapes_of(skeleton(model.without_own_code())).items()
            if (new := _NEW.fullmatch(name)) is None or new[2] in made
        }

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        if (new := _NEW.fullmatch(name)) is None:
            self._dense.read(name, target, offsets)
        elif new[2] == _SHARED_OUT:
            target.zero_()  # so the shared experts add nothing yet
        elif new[2] == _ROUTER:
            self._draw_router(name, target, offsets)
        else:
            for number in range(len(target)):
                if number < self._slices:
                    self._read_expert(new[1], target[number], (offsets[0] + number, *offsets[1:]))
                else:
                    target[number] = target[number - self._slices]

    def _read_expert(self, layer: str, target: Tensor, offsets: Shape) -> None:
        first = offsets[0] % self._slices * self._model.expert_width
        if target.ndim == 2:
            corner = offsets[1], first + offsets[2]
            self._dense.read(f"{layer}.ffn.down_proj.weight", target, corner)
            target *= self._slices
            return
        for part, kind in zip(target, ("gate", "up")[-len(target) :], strict=True):
            self._dense.read(
                f"{layer}.ffn.{kind}_proj.weight", part, (first + offsets[2], offsets[3])
            )

    def _draw_router(self, name: str, target: Tensor, offsets: Shape) -> None:
        spec, shape = ParameterSpec(("choice", "hidden")), self.shapes[name]
        for number, row in enumerate(target.split(1) if len(target) else [], offsets[0]):
            corner = number // self._slices, offsets[1]
            fill_slice(
                row,
                name,
                spec,
                shape=shape,
                offsets=corner,
                seed=self._seed,
                std=self._model.init_std,
            )
