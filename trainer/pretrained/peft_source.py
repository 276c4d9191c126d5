"""Reads a PEFT adapter as the initial values of a run's LoRA adapters (`lora.path`).

It is converted exactly. Each of its scales is folded into B. Where it adapts an expert's gate and
up-projection apart, ours has both of their ranks. Ranks and modules that it lacks start as usual.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.adapters import adaptable_modules, adapter_of, nf4_layouts
from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.families.adapter_names import PREFIX, A, AdaptedMatrix, B, adapted_matrices
from meshmoe.models.families.base import Family
from meshmoe.models.families.registry import choose_family, family_of
from meshmoe.models.families.tensor_names import HFTensor
from meshmoe.models.layers.parameters import initialise_shard, parameter_specs
from meshmoe.models.vision.encoder import is_vision
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.pretrained.source import Shape, WeightSource
from meshmoe.trainer.pretrained.tensor_files import TensorFiles
from meshmoe.trainer.stores import Location

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_KEY = "lora.path"
# Settings with which PEFT computes something else than W + scale B A.
_VARIANTS = "use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"
_INITS_THAT_CHANGE_THE_BASE = re.compile("pissa|olora|corda|loftq|astra", re.IGNORECASE)

Pair = tuple[Tensor, Tensor]  # A [rank, in] and B [..., rank]


def _family(model: ModelConfig) -> Family:
    if model.path is not None and not model.upcycle:
        with contextlib.suppress(UserError):  # a checkpoint's pretrained model may be gone
            folder = hub.model_folder(_KEY, model.path, model.revision)
            return family_of(hub.read_json(_KEY, folder / hub.CONFIG))
    try:
        return choose_family(model, None, for_vllm=False)
    except ValueError as error:
        raise UserError(f"{_KEY}: {error}") from None


class PeftAdapter:
    """An adapter's folder, matched against the matrices of `model`."""

    def __init__(self, path: str, model: ModelConfig) -> None:
        self._folder = folder = history.existing_folder(_KEY, path)
        if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).exists()]:
            raise UserError(
                f"{_KEY}: {folder} has no {missing[0]}, as PEFT's save_pretrained writes."
            )
        self._config = self._read_config(folder / CONFIG)
        self._files = TensorFiles([folder / WEIGHTS], {})
        self._keys = {name.removeprefix(PREFIX): name for name in self._files.tensors}
        meta = meta_model(model.without_mtp())
        in_encoder = [f"{name}.weight" for name in adaptable_modules(meta) if is_vision(name)]
        weights = [*nf4_layouts(meta), *in_encoder]
        self.shapes = {name: tuple(meta.get_parameter(name).shape) for name in weights}
        # For each of our weights that it adapts: their matrices, each with our weight's place.
        self.places: dict[str, list[tuple[AdaptedMatrix, HFTensor]]] = {}
        self._match(_family(model), model)

    @staticmethod
    def _read_config(path: Location) -> dict[str, Any]:
        config = hub.read_json(_KEY, path)
        rank, alpha = config.get("r"), config.get("lora_alpha")
        is_sized = isinstance(rank, int) and isinstance(alpha, int | float) and min(rank, alpha) > 0
        if config.get("peft_type") != "LORA" or not is_sized:
            raise UserError(f"{_KEY}: {path} is not that of a LoRA adapter, with r and lora_alpha.")
        refused = [key for key in _VARIANTS if config.get(key)]
        if _INITS_THAT_CHANGE_THE_BASE.match(str(config.get("init_lora_weights"))):
            refused.append("init_lora_weights")
        if refused:
            raise UserError(
                f"{_KEY}: {path} has {refused[0]}={config[refused[0]]}, and meshmoe reads plain "
                "LoRA. Merge it with PEFT, and give the result as model.path."
            )
        return config

    def _match(self, family: Family, model: ModelConfig) -> None:
        modules = {key.removesuffix(A) for key in self._keys if key.endswith(A)}
        roots = {module.partition(".layers.")[0] for module in modules}
        stored = {f"{root}.{family.names.embedding}.weight" for root in roots}
        stored |= {f"{module}.weight" for module in modules}
        used: set[str] = set()
        for stacked in (False, True):
            for matrix in adapted_matrices(self.shapes, family, model, stored, stacked=stacked):
                keys = {matrix.module + A, matrix.module + B}
                if keys <= self._keys.keys() - used and self._fits(matrix):
                    used |= keys
                    for name, location in matrix.parts:
                        self.places.setdefault(name, []).append((matrix, location))
        if unused := sorted(self._keys.keys() - used):
            raise UserError(
                f"{_KEY}: {self._folder} has tensors that fit no linear layer or expert of this "
                f"model: {listed(summarise(unused)[:3])}. If it was made for this model, merge it "
                "with PEFT, and give the result as model.path."
            )

    def _fits(self, matrix: AdaptedMatrix) -> bool:
        a, b = (self._files.tensors[self._keys[matrix.module + end]].shape for end in (A, B))
        is_matrix = len(a) == len(b) == 2 and a[0] == b[1] and a[0] % matrix.stack_size == 0
        return is_matrix and (b[0], a[1]) == matrix.shape

    def _setting(self, key: str, patterns: str, matrix: AdaptedMatrix) -> float:
        """Return `r` or `lora_alpha` for one matrix, which a pattern may override."""
        name = matrix.parameter or matrix.module
        for pattern, value in (self._config.get(patterns) or {}).items():
            with contextlib.suppress(re.error):
                if re.match(rf"(.*\.)?({pattern})$", name):
                    return value
        return self._config[key]

    @property
    def scale(self) -> float:
        """alpha / rank, for the matrices that no pattern names."""
        return self._scale(self._config["r"], self._config["lora_alpha"])

    def _scale(self, rank: float, alpha: float) -> float:
        return alpha / (rank**0.5 if self._config.get("use_rslora") else rank)

    def _read(self, matrix: AdaptedMatrix, location: HFTensor) -> Pair:
        """Return the A and the scaled B of the rows that one of our matrices has."""
        a_key, b_key = (self._keys[matrix.module + end] for end in (A, B))
        stack, (expert,) = matrix.stack_size, location.their_index or (0,)
        rank = self._files.tensors[a_key].shape[0] // stack
        a = self._files.read(a_key, [slice(expert * rank, (expert + 1) * rank)]).float()
        b = self._files.read(b_key, [slice(None), slice(expert, None, stack)]).float()
        alpha = self._setting("lora_alpha", "alpha_pattern", matrix)
        return a, b[list(location.their_rows)] * self._scale(rank, alpha)

    def pairs(self, name: str) -> Iterator[tuple[Shape, Pair]]:
        """Yield the adapter of one of our weights, or of each of its experts with its index."""
        by_expert: dict[Shape, dict[Shape, Pair]] = {}
        for matrix, location in self.places[name]:
            expert, part = location.our_index[:1], location.our_index[1:]
            by_expert.setdefault(expert, {})[part] = self._read(matrix, location)
        for expert, parts in by_expert.items():
            a, b = self._joined(parts, self.shapes[name][len(expert) : -1])
            if len(a) > self._config["r"] and b.any():  # drop the ranks of other fused projections
                used = b.flatten(0, -2).any(0)
                a, b = a[used], b[..., used]
            yield expert, (a, b)
        self._files.close()

    @staticmethod
    def _joined(parts: dict[Shape, Pair], outputs: Shape) -> Pair:
        """Join the gate's and the up-projection's adapters. Equal A's become one."""
        a_parts = [a for a, _ in parts.values()]
        shared = all(torch.equal(a, a_parts[0]) for a in a_parts)
        a = a_parts[0] if shared else torch.cat(a_parts)
        b, first = torch.zeros(*outputs, len(a)), 0
        for part, (part_a, part_b) in parts.items():
            b[part][:, first : first + len(part_a)] = part_b
            first += 0 if shared else len(part_a)
        return a, b

    def needed_rank(self) -> int:
        """Return the least `lora.rank` that holds all of it."""
        ranks = [len(a) for name in self.places for _, (a, _) in self.pairs(name)]
        return max(ranks, default=self._config["r"])


class WithPeftAdapter:
    """Wraps the source of a base, and adds the adapters of `lora.path`."""

    def __init__(self, base: WeightSource, config: RunConfig) -> None:
        assert config.lora.path is not None
        self._base, self._config = base, config
        self._adapter = PeftAdapter(config.lora.path, config.model)
        model = Blueprint(config).unsharded
        self._specs, self._weights = parameter_specs(model), dict[str, str]()
        for name in self._adapter.places:
            names = adapter_of(name)
            if names is None or names.a not in self._specs:
                advice = " Add `vision` to that list." if is_vision(name) else ""
                raise UserError(
                    f"{_KEY} adapts {name}, which lora.apply_modules leaves out.{advice}"
                )
            self._weights |= dict.fromkeys(names, name)
        if (needed := self._adapter.needed_rank()) > config.lora.rank:
            raise UserError(
                f"{_KEY} needs lora.rank={needed} or more, and it is {config.lora.rank}."
            )
        self.shapes = {name: tuple(model.get_parameter(name).shape) for name in self._weights}
        self.shapes |= base.shapes
        self._pairs = functools.lru_cache(1)(lambda name: list(self._adapter.pairs(name)))

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        if name not in self._weights:
            self._base.read(name, target, offsets)
            return
        config, shape = self._config, self.shapes[name]
        full, origin = torch.empty(shape), (0,) * len(shape)
        place = {"shape": shape, "offsets": origin}
        initialise_shard(full, name, self._specs[name], **place, seed=config.seed, std=0.0)
        for expert, (a, b) in self._pairs(self._weights[name]):
            if name.endswith("_a"):
                full[expert][: len(a)] = a
            else:
                full[expert][..., : len(a)] = b * (config.lora.rank / config.lora.alpha)
        region = zip(offsets, target.shape, strict=True)
        target.copy_(full[tuple(slice(start, start + size) for start, size in region)])
