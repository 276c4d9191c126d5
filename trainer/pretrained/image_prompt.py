"""Turns the text and the image files of `meshmoe generate` into a model's inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from meshmoe.models.vision.images import Image
from meshmoe.trainer.data import pixels
from meshmoe.trainer.data.prepare.chat import encode_image_prompt
from meshmoe.trainer.data.tokenizer import Tokenizer, chat_templates
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.image_processor import image_settings, image_token_id
from meshmoe.trainer.pretrained.stored import StoredModel

if TYPE_CHECKING:
    import PIL.Image


def encode_with_images(
    text: str, files: Sequence[str], model: StoredModel, tokenizer: Tokenizer | None, *, chat: bool
) -> tuple[list[int], list[Image]]:
    """Return a prompt's tokens and its images, or refuse what the model cannot read."""
    if not (vision := model.config.vision):
        raise UserError(
            f"--image needs a vision encoder, and {model.name} has none that meshmoe reads."
        )
    if tokenizer is None or (token_id := image_token_id(vision, tokenizer)) is None:
        raise UserError(
            f"--image needs a tokenizer with an image token, and {model.name} has none."
        )
    if chat and not chat_templates(tokenizer.files):
        raise UserError(f"--chat needs a chat template, and {model.name} has none.")
    settings, opened = image_settings(vision, token_id), [_open(file) for file in files]
    grids = [pixels.grid_for(*image.size, settings) for image in opened]
    ids, starts = encode_image_prompt(text, grids, tokenizer, settings, chat=chat)
    if len(ids) > model.context_length:
        raise UserError(
            f"The prompt has {len(ids):,} tokens, {ids.count(token_id):,} of them for --image, and "
            f"the model's context is {model.context_length:,}. Give a smaller image, or less text."
        )
    return ids, [
        Image(0, start, grid, torch.from_numpy(pixels.to_patches(image, grid, settings)))
        for start, grid, image in zip(starts, grids, opened, strict=True)
    ]


def _open(file: str) -> "PIL.Image.Image":
    try:
        return pixels.open_image(pixels.read_image_file(Path(file)))
    except pixels.BadImage as error:
        raise UserError(f"--image: {file} {error}.") from None


def shortened(prompt: list[int], images: Sequence[Image]) -> list[int]:
    """Return a prompt for display, with only the first token of each image."""
    starts = {image.start for image in images}
    image_tokens = {prompt[start] for start in starts}
    return [token for at, token in enumerate(prompt) if at in starts or token not in image_tokens]
