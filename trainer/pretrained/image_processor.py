"""Translates between `model.vision` and the files in which transformers keeps its image processor.

The processor gives the normalisation and the range of image sizes. It also repeats the encoder's
patch size, which must agree.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from meshmoe.models.config import VisionConfig
from meshmoe.models.config.vision import CHANNELS
from meshmoe.models.families.hf_config import HFConfig, not_implemented, without_keys
from meshmoe.trainer import hub
from meshmoe.trainer.data import processor
from meshmoe.trainer.data.pixels import ImageSettings
from meshmoe.trainer.data.processor import PREPROCESSOR, PROCESSOR
from meshmoe.trainer.data.tokenizer import Tokenizer

_VIDEO_PREPROCESSOR = "video_preprocessor_config.json"
_PATCH_KEYS = "patch_size", "temporal_patch_size", "merge_size"
_ONLY_VALUE = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}
# CLIP's, which transformers assumes for a processor that gives none.
_NORMALISATION = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_TOKENS = {
    "vision_start_token_id": processor.VISION_START,
    "vision_end_token_id": processor.VISION_END,
    "video_token_id": "<|video_pad|>",
}

Documents = dict[str, dict[str, Any]]  # the contents of JSON files, by name


def _encoded(documents: Documents) -> dict[str, bytes]:
    return {name: json.dumps(one, indent=2).encode() for name, one in documents.items()}


def _image_section(documents: Documents) -> Any:
    return documents.get(PROCESSOR, {}).get("image_processor") or documents.get(PREPROCESSOR, {})


def read_documents(key: str, name: str, revision: str | None) -> Documents:
    """Return those of a Hugging Face model's processor files that it has."""
    folder = hub.model_folder(key, name, revision)
    files = (file for file in hub.PROCESSOR_FILES if (folder / file).exists())
    return {file: hub.read_json(key, folder / file) for file in files}


def read_processor(
    documents: Documents, name: str, encoder: Mapping[str, Any], ignored: Collection[str]
) -> dict[str, Any]:
    """Return the dotted keys below `model` that the processor adds to the `encoder`'s.

    A setting that we lack raises `UnsupportedConfig`, unless it is `ignored`.
    """
    section = _image_section(documents)
    if not isinstance(section, dict):
        raise not_implemented("image_processor", section, "It must be an object.")
    if not (section := without_keys(section, ignored)):
        return {}
    hf = HFConfig(section, _NORMALISATION | {"do_normalize": True})
    for key, value in _ONLY_VALUE.items():
        if hf.get(key) not in (None, value):
            raise not_implemented(key, hf[key])
    for key in _PATCH_KEYS:
        if hf.get(key) not in (None, size := encoder[f"vision.{key}"]):
            raise not_implemented(key, hf[key], f"The encoder in {hub.CONFIG} takes {size}.")
    files = _encoded({PREPROCESSOR: section})
    patch = {key: encoder[f"vision.{key}"] for key in ("patch_size", "merge_size")}
    settings = processor.read_image_settings(files, name, 0, **patch)
    keys: dict[str, Any] = {"min_pixels": settings.min_pixels, "max_pixels": settings.max_pixels}
    for key, identity in (("image_mean", 0.0), ("image_std", 1.0)):
        value = hf[key] if hf.get("do_normalize") else identity
        keys[key] = value if isinstance(value, list) else [value] * CHANNELS
    return {f"vision.{key}": value for key, value in keys.items()}


def image_settings(vision: VisionConfig, image_token_id: int) -> ImageSettings:
    """Return how to resize images for an encoder. Sizes that it leaves open are `prepare`'s."""
    keys = "patch_size", "merge_size", "min_pixels", "max_pixels"
    sizes = {key: getattr(vision, key) for key in keys}
    return processor.read_image_settings({}, "model.vision", image_token_id, **sizes)


def image_token_id(vision: VisionConfig, tokenizer: Tokenizer | None) -> int | None:
    """Return the model's image token. One that was trained without images takes its tokenizer's."""
    if vision.image_token_id is None and tokenizer is not None:
        return tokenizer.id_of(processor.image_token(tokenizer))
    return vision.image_token_id


def marker_token_ids(
    tokenizer: Tokenizer | None, source_config: Mapping[str, Any], unused_id: int
) -> dict[str, int]:
    """Return the keys of config.json for the tokens around an image, and for video's.

    One that the model lacks gets the `unused_id`, as transformers' default may be a word's.
    """
    ids = {key: source_config.get(key, unused_id) for key in _TOKENS}
    found = {key: tokenizer.id_of(text) for key, text in _TOKENS.items()} if tokenizer else {}
    return ids | {key: token_id for key, token_id in found.items() if token_id is not None}


def write_processor(vision: VisionConfig, source: Documents) -> dict[str, bytes]:
    """Return the processor's files: the pretrained model's, if any, with our settings."""
    shared = {key: getattr(vision, key) for key in (*_PATCH_KEYS, *_NORMALISATION)}
    shared |= _ONLY_VALUE | {"do_normalize": True}
    image = json.loads(processor.preprocessor_file(image_settings(vision, 0), {}))
    before = _image_section(source)
    kept = ("image_processor_type", "processor_class", "do_convert_rgb")
    image |= {key: before[key] for key in kept if key in before} | shared

    documents = source | {PREPROCESSOR: image}
    if _VIDEO_PREPROCESSOR in source:
        documents[_VIDEO_PREPROCESSOR] = source[_VIDEO_PREPROCESSOR] | shared
    if nested := source.get(PROCESSOR):  # transformers 5 looks here first
        documents[PROCESSOR] = nested | {"image_processor": image}
        if isinstance(video := nested.get("video_processor"), dict):
            documents[PROCESSOR]["video_processor"] = video | shared
    return _encoded(documents)
