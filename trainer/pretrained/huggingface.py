"""A Hugging Face model's tensors, held against the model that they are to fill."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.models.build import skeleton
from meshmoe.models.config import ModelConfig
from meshmoe.models.families.config_in import family_of
from meshmoe.models.families.names import blanks, parts
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS, SOURCE
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.pretrained.files import FLOATS, TensorFiles
from meshmoe.trainer.pretrained.source import Shape, shapes_of

KEY = "model.path"

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_MOST_SHOWN, _ROWS_AT_ONCE = 3, 2048


class Pretrained:
    def __init__(self, model: ModelConfig, *, compare_tied_head: bool = True) -> None:
        """Downloads what is not here yet. Refuses a tensor that is missing, extra or misshapen.

        To compare a stored head with the embedding that it is tied to reads both in full, so one
        process of a run does that. All other checks read only the files' headers.
        """
        assert model.path is not None
        self._model, self._folder = model, hub.small_files(KEY, model.path, model.revision)
        self._config = config = hub.read_json(KEY, self._folder / hub.CONFIG)
        self._family, self._compare_tied_head = family_of(config), compare_tied_head
        block = (config.get("quantization_config") or {}).get("weight_block_size")
        self._files = files = TensorFiles(hub.weight_files(KEY, model.path, model.revision), block)
        wanted = shapes_of(skeleton(model.without_own_code()))
        self._parts = {
            n: parts(self._family, n, shape, files.tensors) for n, shape in wanted.items()
        }
        if config.get("tie_word_embeddings") and _HEAD not in files.tensors:
            self._parts["head.weight"] = self._parts["embed.weight"]  # the user may untie them
        elif config.get("tie_word_embeddings") and _EMBEDDING not in files.tensors:
            shape = wanted["embed.weight"]
            self._parts["embed.weight"] = parts(self._family, "head.weight", shape, files.tensors)
        self.shapes = {  # a bias that the user has turned on starts from zero
            name: shape
            for name, shape in wanted.items()
            if not name.endswith(ROUTER_BIAS) or self._family.model_type == "deepseek_v3"
        }
        self.notes: list[str] = []
        if faults := list(self._faults()):
            raise UserError("\n  ".join([f"{KEY}: {model.path} does not fit the model:", *faults]))
        files.close()

    def _faults(self) -> Iterator[str]:
        stored = self._files.tensors
        wanted = {part.name: part.shape for name in self.shapes for part in self._parts[name]}
        extra = [name for name in stored if name not in wanted and not self._is_spare(name)]
        missing = [name for name in wanted if name not in stored]
        for what, names in (("missing", missing), ("not used", extra)):
            if names:
                short = names if len(names) <= _MOST_SHOWN else summarise(sorted(names))
                more = f" and {len(short) - _MOST_SHOWN} more" * (len(short) > _MOST_SHOWN)
                yield f"{what}: {listed(short[:_MOST_SHOWN])}{more}"
        faults = [
            f"{name} has the shape {list(stored[name].shape)}, and should have {list(shape)}"
            if stored[name].shape != shape
            else self._files.fault(name)
            for name, shape in wanted.items()
            if name in stored
        ]
        found = [fault for fault in faults if fault]
        yield from (
            f"{one}{f' (and {len(found) - 1} more)' * (len(found) > 1)}" for one in found[:1]
        )
        if _HEAD in extra and self._model.tie_embeddings:
            yield f"{_HEAD} differs from the embedding. Add model.tie_embeddings=false."
        if missing and self._model.moe_layers and not self._family.experts_key:
            yield "To give a dense model experts, add model.upcycle=true."

    def _is_spare(self, name: str) -> bool:
        """Whether the model computes the same without it."""
        stored, layers = self._files.tensors, self._config["num_hidden_layers"]
        if name == _HEAD:
            if _EMBEDDING not in stored or stored[_EMBEDDING].shape != stored[name].shape:
                return False
            return not self._compare_tied_head or self._head_equals_embedding()
        drafts = self._config.get("num_nextn_predict_layers") or 0
        if (layer := re.match(r"model\.layers\.(\d+)\.", name)) and 0 <= int(
            layer[1]
        ) - layers < drafts:
            self.notes[:] = ["the pretrained model's multi-token prediction layers are left out"]
            return True
        if name.endswith(".rotary_emb.inv_freq"):
            return True
        return (
            not self._model.shared_width
            and blanks(self._family, self._model).get(name) == stored[name].shape
        )

    def _head_equals_embedding(self) -> bool:
        rows, columns = self._files.tensors[_HEAD].shape
        for first in range(0, rows, _ROWS_AT_ONCE):
            box = slice(first, min(rows, first + _ROWS_AT_ONCE)), slice(0, columns)
            if not torch.equal(*(self._files.read(n, box).float() for n in (_HEAD, _EMBEDDING))):
                return False
        return True

    @waiting_for_disk
    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        for part in self._parts[name] if target.numel() else []:
            depth = len(part.our_index)
            place = tuple(at - start for at, start in zip(part.our_index, offsets, strict=False))
            if all(0 <= at < size for at, size in zip(place, target.shape, strict=False)):
                own, starts = (
                    target[place],
                    (offsets[depth] + part.first_row, *offsets[depth + 1 :]),
                )
                spans = zip(
                    (*part.their_index, *starts),
                    (*[1] * len(part.their_index), *own.shape),
                    strict=True,
                )
                box = [slice(start, start + size) for start, size in spans]
                own.copy_(self._files.read(part.name, box).view_as(own))
                note_progress()
        self._files.close()

    def files_to_keep(self) -> dict[str, bytes]:
        """What an export needs, so that it does not depend on the source being there."""
        stored = self._files.tensors
        dtypes = {name: FLOATS.get(stored[self._parts[name][0].name].dtype) for name in self.shapes}
        elements: Counter[str] = Counter()
        for name, dtype in dtypes.items():
            elements[dtype or ""] += math.prod(self.shapes[name])
        usual = next((dtype for dtype, _ in elements.most_common() if dtype), "bfloat16")
        record = {
            "name": self._model.path,
            "revision": self._model.revision,
            "config": self._config,
            "dtype": usual,
            "other_dtypes": {name: one for name, one in dtypes.items() if one not in (None, usual)},
        }
        if (self._folder / hub.GENERATION).exists():
            hub.read_json(KEY, self._folder / hub.GENERATION)  # or only the export would show it
        generation = hub.read_files(KEY, self._folder, [hub.GENERATION])
        return {SOURCE: json.dumps(record, indent=1).encode(), **generation}
