"""Reads a Hugging Face model's weights under our names, after checking that they fit our model.

The check is strict in both directions: each of our tensors must be stored with the right shape,
and each stored tensor must be used, be known to change nothing, or be one that
`untrained.py` carries over to the export.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.families import vision
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.registry import family_of
from meshmoe.models.families.tensor_names import HFTensor
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS, SOURCE
from meshmoe.trainer.config.patterns import summarise
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.pretrained import image_processor, untrained
from meshmoe.trainer.pretrained.settings import KEY
from meshmoe.trainer.pretrained.source import Shape, saved_shapes
from meshmoe.trainer.pretrained.tensor_files import FLOAT_DTYPES, TensorFiles
from meshmoe.trainer.stores import in_parallel, is_url

PROCESSOR_RECORD = "processor"  # the key in source.json

_HEAD = "lm_head.weight"
_LAYOUT_MARKS = ".embed_tokens.weight", ".experts.gate_up_proj", ".experts.down_proj"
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
        self._folder = hub.model_folder(KEY, model.path, model.revision)
        self._config = hub.read_json(KEY, self._folder / hub.CONFIG)
        self._family = family_of(self._config)
        self._files = TensorFiles(hub.weight_files(KEY, model.path, model.revision), self._config)
        stored = self._files.tensors
        self._embedding = self._family.locate("embed.weight", (), model, stored)[0].name

        # An MTP layer or a vision encoder that the user has turned on, and the model lacks, starts
        # anew. So does a router bias that the family lacks, from zero.
        if not self._family.has_encoder(self._config):
            self._model = model = model.without_vision()
        loaded = [n for n in self._family.exported_mtp_layers(model) if self._has_layer(n)]
        self.new_mtp_layers = [n for n in model.mtp_layers if n not in loaded]
        new = tuple(f"{module}.{n}." for n in self.new_mtp_layers for module in ("layers", "mtp"))
        self.shapes = {
            name: shape
            for name, shape in saved_shapes(meta_model(model.without_custom_code())).items()
            if self._family.has_router_bias or not name.endswith(ROUTER_BIAS)
            if not name.startswith(new)
        }
        self._locations = self._locate_tensors()
        self._needed = {one.name: one.shape for n in self.shapes for one in self._locations[n]}
        # We run MTP with the decoder's embedding and head, as servers do.
        self._ignored = {*self._family.mtp_copies(loaded), *self._empty_placeholders()}
        self._untrained = [name for name in stored if self._is_untrained(name, loaded)]
        if mismatches := list(self._mismatches()):
            heading = f"{KEY}: {model.path} does not fit the model:"
            raise UserError("\n  ".join([heading, *mismatches]))
        self._files.close()

    def notes(self, *, upcycled: bool) -> Iterator[str]:
        """Yield remarks on the untrained tensors, for the run's summary."""
        fate = "leaves {} out" if upcycled else "carries {} over"
        if any(untrained.is_encoder_tensor(name, self._config) for name in self._untrained):
            yield f"only the text model is trained; an export {fate.format('the encoders')}"
        if any(untrained.is_mtp_tensor(name, self._config) for name in self._untrained):
            yield (
                "the pretrained model's multi-token prediction layers are not trained; an export "
                f"{fate.format('them')}"
            )

    @waiting_for_disk
    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        """Fill `target` with the slice of our tensor `name` that starts at `offsets`."""
        locations = self._locations[name] if target.numel() else []
        if is_url(self._folder):  # each expert may be a tensor, and so a request, of its own
            detached = target.detach()  # the threads do not inherit `no_grad`
            in_parallel(lambda one: self._read_overlap(one, detached, offsets), locations)
        else:
            for location in locations:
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
        starts = offsets[len(local_index) :]
        spans = [slice(at, at + size) for at, size in zip(starts, destination.shape, strict=True)]
        rows = location.their_rows[spans[0]]
        is_run = isinstance(rows, range) and rows.step == 1
        spans[0] = slice(rows[0], rows[-1] + 1) if is_run else slice(min(rows), max(rows) + 1)
        leading = [slice(i, i + 1) for i in location.their_index]
        if len(location.matrix_shape) > len(spans):  # a convolution, which we keep as a matrix
            values = self._files.read(location.name, spans[:1]).flatten(1)[:, spans[1]]
        else:
            index = [*leading, *(reversed(spans) if location.transposed else spans)]
            values = self._files.read(location.name, index)[(0,) * len(leading)]
        if location.transposed:
            values = values.T
        destination.copy_(values if is_run else values[torch.tensor(rows) - spans[0].start])
        note_progress()

    def assets(self) -> dict[str, bytes]:
        """Return the files that checkpoints must carry for an export."""
        dtypes: dict[str, str] = {}
        elements: Counter[str] = Counter()
        for name, shape in self.shapes.items():
            stored = self._files.tensors[self._locations[name][0].name]
            if dtype := FLOAT_DTYPES.get(stored.dtype):  # nothing is quantised again
                dtypes[name] = dtype
                elements[dtype] += math.prod(shape)
        main_dtype = max(elements, key=elements.__getitem__, default="bfloat16")
        record: dict[str, object] = {
            "name": self._model.path,
            "revision": self._model.revision,
            "config": self._config,
            "dtype": main_dtype,
            "other_dtypes": {name: dtype for name, dtype in dtypes.items() if dtype != main_dtype},
        }
        if self._family.wrapper:  # it has several spellings, and an export keeps this one
            record["layout"] = {n: s for n, s in self._needed.items() if n.endswith(_LAYOUT_MARKS)}
        if self._model.vision:
            record[PROCESSOR_RECORD] = image_processor.read_documents(
                KEY, str(self._model.path), self._model.revision
            )
        if self._untrained:
            path = str(self._model.path)
            record[untrained.RECORD] = untrained.describe(path, self._files, self._untrained)
            self._files.close()
        if (self._folder / hub.GENERATION).exists():
            hub.read_json(KEY, self._folder / hub.GENERATION)  # refuse damage now, not at export
        generation = hub.read_files(KEY, self._folder, [hub.GENERATION])
        return {SOURCE: json.dumps(record, indent=1).encode(), **generation}

    def _locate_tensors(self) -> dict[str, list[HFTensor]]:
        family, model = self._family, self._model
        stored = {name: tensor.shape for name, tensor in self._files.tensors.items()}
        locations = {
            name: [
                family.as_stored(one, stored) for one in family.locate(name, shape, model, stored)
            ]
            for name, shape in self.shapes.items()
        }
        # A tied matrix may be stored under either name, and the user may untie it.
        settings = self._family.defaults | self._family.text_config(self._config)
        if settings.get("tie_word_embeddings"):
            if _HEAD not in stored:
                locations["head.weight"] = locations["embed.weight"]
            elif self._embedding not in stored:
                locations["embed.weight"] = [HFTensor(_HEAD, self.shapes["embed.weight"])]
        return locations

    def _mismatches(self) -> Iterator[str]:
        """Describe how the stored tensors differ from those that the model needs."""
        stored, needed = self._files.tensors, self._needed
        accounted_for = {*needed, *self._ignored, *self._untrained}
        missing = [name for name in needed if name not in stored]
        unused = [name for name in stored if name not in accounted_for and not self._can_skip(name)]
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
        if missing and all(name.startswith(vision.ROOT) for name in missing):
            yield "To load the text model alone, add model.vision.num_layers=0."

    def _can_skip(self, name: str) -> bool:
        """Return whether the model computes the same logits without this stored tensor."""
        stored = self._files.tensors
        if name == _HEAD:
            if self._embedding not in stored or stored[self._embedding].shape != stored[name].shape:
                return False
            return not self._compare_tied_head or self._head_equals_embedding()
        return name.endswith(".rotary_emb.inv_freq")

    def _empty_placeholders(self) -> list[str]:
        """List the shared experts of width 0, which an export writes if the family needs one."""
        stored = self._files.tensors
        if self._model.shared_width:
            return []
        shapes = self._family.placeholder_tensors(self._model, stored)
        return [name for name in shapes if name in stored and stored[name].shape == shapes[name]]

    def _has_layer(self, layer: int) -> bool:
        name = f"layers.{layer}.attention_norm.weight"
        return self._family.locate(name, (), self._model)[0].name in self._files.tensors

    def _is_untrained(self, name: str, loaded_mtp_layers: list[int]) -> bool:
        if name in self._needed or name in self._ignored:
            return False
        names, layers = self._family.names, self._model.num_layers
        # What a trained MTP layer leaves unused is a mismatch, as in any other layer.
        trained = tuple(f"{names.layer(n, layers, ())}." for n in loaded_mtp_layers)
        if untrained.is_mtp_tensor(name, self._config):
            return not name.startswith(trained)
        return untrained.is_encoder_tensor(name, self._config) and not self._model.vision

    def _head_equals_embedding(self) -> bool:
        rows, columns = self._files.tensors[_HEAD].shape
        for first in range(0, rows, _ROWS_PER_READ):
            index = slice(first, min(rows, first + _ROWS_PER_READ)), slice(0, columns)
            head, embedding = (self._files.read(n, index).float() for n in (_HEAD, self._embedding))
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
