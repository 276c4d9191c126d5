"""Chooses the field that lists a row's images, and refuses a file whose images would be lost."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from meshmoe.trainer.data.prepare.fields import IMAGE_FIELDS, Fields, is_prose
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location

NO_IMAGE_FIELD = "none"  # a value of `--image-field`
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|p[bgp]m|avif|jp2|heic)\Z", re.I)

_IMAGE_START = re.compile(r"data:image/|\udcff\udcd8\udcff|\udc89PNG|RIFF.{2,4}WEBP", re.S)


def with_image_fields(
    path: Location, sample: Sequence[Any], fields: Fields, image_field: str | None
) -> Fields:
    """Add the fields that may list a conversation's images: `--image-field`, or the usual ones.

    A file is refused if its first rows, `sample`, have images in a field that would not be read.
    """
    if image_field == NO_IMAGE_FIELD:
        return fields
    if fields.chat:
        fields = fields._replace(image_names=(image_field,) if image_field else IMAGE_FIELDS)
    elif image_field:
        raise UserError(f"--image-field would do nothing: {path} holds plain text.")
    elif not fields.guessed:
        return fields
    if fields.chat and any(may_have_image(row, fields) for row in sample):
        return fields
    for row in sample:
        for name, value in row.items() if isinstance(row, dict) else ():
            if name.strip().casefold() not in fields.columns and _looks_like_image(value):
                reading = "--field PROMPT,ANSWER: only conversations have images"
                raise UserError(
                    f"{path} has images in '{name}', which would not be read. To leave them out, "
                    f"add --image-field {NO_IMAGE_FIELD}. To read them, add "
                    f"{f'--image-field {name}' if fields.chat else reading}."
                )
    return fields


def _looks_like_image(value: Any) -> bool:
    """Return whether a field holds an image's local path or its bytes, or a list of those."""
    if isinstance(value, list):
        return any(map(_looks_like_image, value))
    if isinstance(value, dict):
        return any(_looks_like_image(value.get(key)) for key in ("bytes", "path"))
    if isinstance(value, bytes):  # as Parquet's reader decodes a column that it takes for text
        value = value[:16].decode(errors="surrogateescape")
    if isinstance(value, str):
        is_path = IMAGE_SUFFIX.search(value[-6:]) and "://" not in value and not is_prose(value)
        return bool(is_path or _IMAGE_START.match(value))
    return False


def may_have_image(row: Any, fields: Fields) -> bool:
    """Return whether a row, parsed or as JSON text, has a key or a part named for images."""
    if isinstance(row, dict):
        has_key = any(_image_key(fields.image_names).match(f'"{key.strip()}"') for key in row)
        return has_key or may_have_image(list(row.values()), fields)
    if isinstance(row, list):
        return any(may_have_image(item, fields) for item in row)
    return isinstance(row, str) and bool(_image_key(fields.image_names).search(row))


@functools.cache
def _image_key(names: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern for these names in JSON, but not inside one of its strings."""
    keys = [name.rpartition(".")[2] for name in (*names, "image", "image_url")]
    return re.compile(rf'"(?<!\\")({"|".join(map(re.escape, keys))})"', re.IGNORECASE)
