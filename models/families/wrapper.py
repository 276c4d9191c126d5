"""The multimodal model that holds a family as its `text_config`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.common_keys import Keys
from meshmoe.models.families.vision import QwenEncoder, write_mrope

_SHARED_KEYS = "tie_word_embeddings", "torch_dtype", "dtype"


class Wrapper(NamedTuple):
    """A family's multimodal model."""

    model_type: str
    architecture: str
    encoder: QwenEncoder | None = None
    """Its vision encoder, if we have that. An export carries any other over, untrained."""

    def wrap(self, text: Keys, model: ModelConfig, source: Mapping[str, Any]) -> Keys:
        """Return its config.json, with `text` as that of its text model.

        `source` is the pretrained model's config.json, or empty. It describes what `model` lacks.
        """
        outer = {key: value for key, value in source.items() if key != "quantization_config"}
        outer |= {"model_type": self.model_type, "architectures": [self.architecture]}
        text = {key: value for key, value in text.items() if key != "architectures"}
        before = source.get("text_config") or {}
        old_rope = before.get("rope_parameters") or before.get("rope_scaling") or {}
        mrope = {key: value for key, value in old_rope.items() if key.startswith("mrope_")}
        if self.encoder and model.vision:
            mrope = write_mrope(model)
            outer["vision_config"] = self.encoder.write(model) | {"model_type": self.model_type}
            outer["image_token_id"] = model.vision.image_token_id
        if mrope:
            text["rope_scaling"] = (text["rope_scaling"] or {"rope_type": "default"}) | mrope
        if bidirectional := before.get("use_bidirectional_attention"):  # it applies to images only
            text["use_bidirectional_attention"] = bidirectional
        shared = {key: text[key] for key in _SHARED_KEYS if key in text}
        return outer | shared | {"text_config": text}
