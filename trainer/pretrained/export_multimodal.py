"""Plans what only a multimodal model's export has: image tokens, and its source's tensor layout."""

from collections.abc import Iterator, Mapping
from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Conversion, Family
from meshmoe.trainer import hub
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.pretrained import image_processor
from meshmoe.trainer.pretrained.export_tensors import OutputTensors
from meshmoe.trainer.pretrained.source import Shape


def image_tokens(
    model: ModelConfig, tokenizer_files: Mapping[str, bytes], source_config: Mapping[str, Any]
) -> dict[str, int]:
    """Return the keys of config.json for the tokens of images, or none if it cannot read any."""
    if not model.vision:
        return {}
    has_tokenizer = hub.TOKENIZER in tokenizer_files
    tokenizer = Tokenizer(tokenizer_files, "the checkpoint") if has_tokenizer else None
    if (image_token := image_processor.image_token_id(model.vision, tokenizer)) is None:
        return {}
    markers = image_processor.marker_token_ids(tokenizer, source_config, model.vocab_size or 0)
    return markers | {"image_token_id": image_token}


def stored_layout(family: Family, source: Mapping[str, Any], *, wrapped: bool) -> dict[str, Shape]:
    """Return the tensors whose spelling and form the export follows: see `plan_tensors`."""
    recorded = source.get("layout", {})
    if isinstance(recorded, list):  # older checkpoints have no shapes
        recorded = dict.fromkeys(recorded, ())
    names = family.names
    old_root = root = names.root(recorded)
    if wrapped != family.is_wrapped(source.get("config", {})):
        root = names.root_in_transformers(wrapped=wrapped)
    layout = {name.replace(old_root, root, 1): tuple(shape) for name, shape in recorded.items()}
    return {f"{root}.{names.embedding}.weight": ()} | layout


def expert_notes(
    family: Family, model: ModelConfig, conversion: Conversion, tensors: OutputTensors
) -> Iterator[str]:
    """Yield the caveats on stacked experts that vLLM reads transposed."""
    if (width := conversion.model.expert_width) != model.expert_width:
        yield (
            f"Its experts are widened with zeros, from {model.expert_width} to {width}: vLLM and "
            "transformers read a square one differently."
        )
    places = (place for tensor in tensors.values() for _, place in tensor.parts)
    if family.transposes_experts and any(one.their_index and not one.transposed for one in places):
        yield "As in the source, its experts are not transposed. Only transformers 5 reads that."
