"""Reads a Hugging Face model's weights under our names, after checking that they fit our model.

The check is strict in both directions: each of our tensors must be stored with the right shape,
and each stored tensor must be used, or be one that is known to change nothing.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.registry import family_of
from meshmoe.models.families.tensor_names import HFTensor
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS, SOURCE
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.pretrained.source import Shape, saved_shapes
from meshmoe.trainer.pretrained.tensor_files import FLOAT_DTYPES, TensorFiles

KEY = "model.path"

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_MAX_NAMES_SHOWN = 3
_ROWS_PER_READ = 2048


class HuggingFaceSource:
    """The weights at `model.path`. Constructing it downloads them if necessary, and checks them.

    The checks read only the files' headers, except for `compare_tied_head`: if a tied head is
    stored as well as the embedding, that reads both in full. One process of a run should do so.
    """

    def __init__(self, model: ModelConfig, *, compare_tied_head: bool = True) -> None:
        assert model.path is not None
        self._model = model
        self._compare_tied_head = compare_tied_head
        self._folder = hub.local_folder(KEY, model.path, model.revision)
        self._config = hub.read_json(KEY, self._folder / hub.CONFIG)
        self._family = family_of(self._config)
        fp8_block = (self._config.get("quantization_config") or {}).get("weight_block_size")
        self._files = TensorFiles(hub.weight_files(KEY, model.path, model.revision), fp8_block)

        # A router bias that the user has turned on, and the family lacks, starts from zero.
        self.shapes = {
            name: shape
            for name, shape in saved_shapes(meta_model(model.without_custom_code())).items()
            if self._family.has_router_bias or not name.endswith(ROUTER_BIAS)
        }
        self._locations = self._locate_tensors()
        if mismatches := list(self._mismatches()):
            heading = f"{KEY}: {model.path} does not fit the model:"
            raise UserError("\n  ".join([heading, *mismatches]))
        self._files.close()

    @property
    def notes(self) -> list[str]:
        """Remarks on what was loaded, for the run's summary."""
        if any(self._is_in_mtp_layer(name) for name in self._files.tensors):
            return ["the pretrained model's multi-token prediction layers are left out"]
        return []

    @waiting_for_disk
    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        """Fill `target` with the slice of our tensor `name` that starts at `offsets`."""
        if target.numel():
            for location in self._locations[name]:
                self._read_overlap(location, target, offsets)
        self._files.close()

    def _read_overlap(self, location: HFTensor, target: Tensor, offsets: Shape) -> None:
        """Copy the part of one stored tensor, such as an expert's matrix, that `target` covers."""
        local_index = tuple(
            index - start for index, start in zip(location.our_index, offsets, strict=False)
        )
        if not all(0 <= i < size for i, size in zip(local_index, target.shape, strict=False)):
            return  # another rank holds this expert
        destination = target[local_index]
        starts = list(offsets[len(local_index) :])
        starts[0] += location.first_row
        index = [slice(i, i + 1) for i in location.their_index]
        index += [slice(at, at + size) for at, size in zip(starts, destination.shape, strict=True)]
        destination.copy_(self._files.read(location.name, index).view_as(destination))
        note_progress()

    def assets(self) -> dict[str, bytes]:
        """Return the files that checkpoints must carry, so that an export needs no source."""
        dtypes: dict[str, str] = {}
        elements: Counter[str] = Counter()
        for name, shape in self.shapes.items():
            stored = self._files.tensors[self._locations[name][0].name]
            if dtype := FLOAT_DTYPES.get(stored.dtype):  # FP8 is not exported again
                dtypes[name] = dtype
                elements[dtype] += math.prod(shape)
        main_dtype = max(elements, key=elements.__getitem__, default="bfloat16")
        record = {
            "name": self._model.path,
            "revision": self._model.revision,
            "config": self._config,
            "dtype": main_dtype,
            "other_dtypes": {name: dtype for name, dtype in dtypes.items() if dtype != main_dtype},
        }
        if (self._folder / hub.GENERATION).exists():
            hub.read_json(KEY, self._folder / hub.GENERATION)  # refuse damage now, not at export
        generation = hub.read_files(KEY, self._folder, [hub.GENERATION])
        return {SOURCE: json.dumps(record, indent=1).encode(), **generation}

    def _locate_tensors(self) -> dict[str, list[HFTensor]]:
        stored, locate = self._files.tensors, self._family.names.locate
        locations = {name: locate(name, shape, stored) for name, shape in self.shapes.items()}
        # A tied matrix may be stored under either name, and the user may untie it.
        if self._config.get("tie_word_embeddings"):
            if _HEAD not in stored:
                locations["head.weight"] = locations["embed.weight"]
            elif _EMBEDDING not in stored:
                locations["embed.weight"] = locate("head.weight", self.shapes["embed.weight"])
        return locations

    def _mismatches(self) -> Iterator[str]:
        """Describe how the stored tensors differ from those that the model needs."""
        stored = self._files.tensors
        needed = {one.name: one.shape for name in self.shapes for one in self._locations[name]}
        missing = [name for name in needed if name not in stored]
        unused = [name for name in stored if name not in needed and not self._can_skip(name)]
        if missing:
            yield f"missing: {_abbreviate(missing)}"
        if unused:
            yield f"not used: {_abbreviate(unused)}"

        unreadable = []
        for name, shape in needed.items():
            if name not in stored:
                continue
            if (actual := stored[name].shape) != shape:
                unreadable.append(
                    f"{name} has the shape {list(actual)}, and should have {list(shape)}"
                )
            elif reason := self._files.why_unreadable(name):
                unreadable.append(reason)
        if len(unreadable) > 1:
            yield f"{unreadable[0]} (and {len(unreadable) - 1} more)"
        else:
            yield from unreadable

        if _HEAD in unused and self._model.tie_embeddings:
            yield f"{_HEAD} differs from the embedding. Add model.tie_embeddings=false."
        if missing and self._model.moe_layers and not isinstance(self._family, MoEFamily):
            yield "To give a dense model experts, add model.upcycle=true."

    def _can_skip(self, name: str) -> bool:
        """Return whether the model computes the same logits without this stored tensor."""
        stored = self._files.tensors
        if name == _HEAD:
            if _EMBEDDING not in stored or stored[_EMBEDDING].shape != stored[name].shape:
                return False
            return not self._compare_tied_head or self._head_equals_embedding()
        if self._is_in_mtp_layer(name) or name.endswith(".rotary_emb.inv_freq"):
            return True
        if self._model.shared_width:
            return False
        # An export writes a shared expert of width 0 if the family must have one.
        return self._family.placeholder_tensors(self._model).get(name) == stored[name].shape

    def _is_in_mtp_layer(self, name: str) -> bool:
        """Multi-token prediction layers are numbered on from the decoder's last layer."""
        first = self._config["num_hidden_layers"]
        count = self._config.get("num_nextn_predict_layers") or 0
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return layer is not None and first <= int(layer[1]) < first + count

    def _head_equals_embedding(self) -> bool:
        rows, columns = self._files.tensors[_HEAD].shape
        for first in range(0, rows, _ROWS_PER_READ):
            index = slice(first, min(rows, first + _ROWS_PER_READ)), slice(0, columns)
            head, embedding = (self._files.read(n, index).float() for n in (_HEAD, _EMBEDDING))
            if not torch.equal(head, embedding):
                return False
        return True


def _abbreviate(names: list[str]) -> str:
    if len(names) > _MAX_NAMES_SHOWN:
        names = summarise(sorted(names))
    text = listed(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        text += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    return text
