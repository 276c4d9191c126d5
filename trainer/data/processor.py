"""Reads and writes the files in which transformers keeps a model's image settings and tokens."""

import json
from collections.abc import Mapping
from typing import Any

from meshmoe.trainer import hub
from meshmoe.trainer.data.pixels import MAX_IMAGE_PIXELS, ImageSettings
from meshmoe.trainer.data.tokenizer import Tokenizer, with_chat_templates
from meshmoe.trainer.errors import UserError

PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
VISION_START, IMAGE_PAD, VISION_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"

# ChatML. A message's content is a string, or a list of text and image parts.
IMAGE_TEMPLATE = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}
      {%- if part.type in ['image', 'image_url'] -%}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
      {%- else -%}
        {{- part.text -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\\n' -}}
{%- endif -%}
"""
# transformers' processor looks up the token for video too.
_ADDED_TOKENS = "<|im_start|>", "<|im_end|>", VISION_START, VISION_END, IMAGE_PAD, "<|video_pad|>"

# What transformers assumes for a key that a processor's file leaves out.
_IMPLIED = {"patch_size": 14, "merge_size": 2, "min_pixels": 56 * 56, "max_pixels": 28 * 28 * 1280}
# Without such a file: Qwen3-VL's patches, and from 1 to 1,024 tokens an image.
_DEFAULT_PATCH_SIZE, _DEFAULT_MERGE_SIZE, _DEFAULT_MAX_TOKENS = 16, 2, 1024
_BICUBIC = 3


def image_token(tokenizer: Tokenizer) -> str:
    """Return the text of the token that stands for an image, whether or not it is in use."""
    return tokenizer.special_tokens_map.get("image_token", IMAGE_PAD)


def with_image_tokens(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return a tokenizer's files with tokens for images added, and a template that writes them."""
    import tokenizers

    extended = tokenizers.Tokenizer.from_str(tokenizer.files[hub.TOKENIZER].decode("utf-8-sig"))
    extended.add_special_tokens(list(_ADDED_TOKENS))
    # transformers would take its added tokens from this list, and not from `tokenizer.json`.
    settings = {k: v for k, v in tokenizer.settings.items() if k != "added_tokens_decoder"}
    changed = {hub.TOKENIZER: extended.to_str(), hub.TOKENIZER_CONFIG: json.dumps(settings)}
    files = {**tokenizer.files, **{name: text.encode() for name, text in changed.items()}}
    return with_chat_templates(files, {"default": IMAGE_TEMPLATE})


def _image_processor(files: Mapping[str, bytes], source: str) -> dict[str, Any]:
    """Return the image processor's settings in a model's files, or nothing if it has none."""
    try:
        nested = json.loads(files.get(PROCESSOR, b"{}")).get("image_processor")
        config = dict(nested or json.loads(files.get(PREPROCESSOR, b"{}")))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{source} has a damaged {PROCESSOR} or {PREPROCESSOR}.") from None
    kind = str(config.get("image_processor_type", "Qwen2VL"))
    if not kind.startswith(("Qwen2VL", "Qwen2_5_VL", "Qwen3VL")):
        raise UserError(f"{source} has a {kind}, and only Qwen2VLImageProcessor is supported.")
    if config.get("resample", _BICUBIC) != _BICUBIC:
        raise UserError(f"{source} has resample={config['resample']}, and only 3 is supported.")
    return config


def read_image_settings(
    files: Mapping[str, bytes], source: str, image_token_id: int, **overrides: int | None
) -> ImageSettings:
    """Return the settings in a model's `hub.PROCESSOR_FILES`, with any overrides that are not None.

    `source` names the model in errors.
    """
    values: dict[str, Any] = {}
    if config := _image_processor(files, source):
        size = config["size"] if isinstance(config.get("size"), dict) else {}
        edges = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        for place in (_IMPLIED, size, edges, config):  # the last one wins, as in transformers
            values |= {key: place[key] for key in _IMPLIED if place.get(key) is not None}
    values |= {key: value for key, value in overrides.items() if value is not None}
    for key, value in values.items():
        if type(value) is not int or value < 1:
            raise UserError(f"{source} has {key}={value!r}, which is not a positive integer.")
    patch_size = values.setdefault("patch_size", _DEFAULT_PATCH_SIZE)
    token_pixels = (patch_size * values.setdefault("merge_size", _DEFAULT_MERGE_SIZE)) ** 2
    default_max = max(_DEFAULT_MAX_TOKENS * token_pixels, values.get("min_pixels", 0))
    most = values.setdefault("max_pixels", default_max)
    if most < token_pixels:
        raise UserError(f"max_pixels is {most:,}, and one token covers {token_pixels:,} pixels.")
    if overrides.get("min_pixels") is None:  # it gives way to a lower maximum
        values["min_pixels"] = min(values.get("min_pixels", token_pixels), most)
    if values["min_pixels"] > (limit := min(most, MAX_IMAGE_PIXELS)):
        raise UserError(f"min_pixels is {values['min_pixels']:,}, over the maximum of {limit:,}.")
    return ImageSettings(**values, image_token_id=image_token_id)


def preprocessor_file(settings: ImageSettings, files: Mapping[str, bytes]) -> bytes:
    """Return a `preprocessor_config.json` with these settings, and the others from `files`.

    Without a processor in `files`, the normalisation is Qwen3-VL's.
    """
    config = _image_processor(files, "The model") or {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "temporal_patch_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    config = {key: value for key, value in config.items() if key not in _IMPLIED} | {
        "patch_size": settings.patch_size,
        "merge_size": settings.merge_size,
        "size": {"shortest_edge": settings.min_pixels, "longest_edge": settings.max_pixels},
    }
    return (json.dumps(config, indent=2) + "\n").encode()
