"""Finds the images that a row names, and puts each in its place in the conversation.

A message names an image in a part of its content. Or it only marks the place, with an empty image
part or with `<image>` in its text, and a field of the row lists the images in order. Either way,
the message's content becomes a list of strings and `ImageSource`s.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from meshmoe.trainer.data.prepare.fields import (
    VIDEO_FIELDS,
    Fields,
    find_field,
    parse_json,
)
from meshmoe.trainer.data.prepare.options import BadRow

Message = dict[str, Any]

IMAGE_TAG = "<image>"
MAX_IMAGES = 1024  # of one conversation

_NO_VIDEO = "has a video, and video is not supported. Give frames of it as images"
# LLaVA's convention. Anywhere else, in a row that lists no image, the tag is text, as in SVG.
_TAG_ON_ITS_OWN_LINE = re.compile(rf"\A\s*{IMAGE_TAG}\n|\n{IMAGE_TAG}\s*\Z")


@dataclass(frozen=True)
class ImageSource:
    """An image in a message."""

    value: str | bytes | None = None  # a path, a URI or a file's bytes. None: only its place
    index: int | None = None  # in the row's list, if the part gives one


def image_part(part: Any) -> ImageSource | None:
    """Return the image that a part of a message's content stands for, if it is one."""
    if not isinstance(part, dict):
        return None
    kind = str(part.get("type") or "")
    if "video" in kind or any(part.get(name) for name in VIDEO_FIELDS):
        raise BadRow(_NO_VIDEO)
    named = part.get("image") or part.get("image_url")
    if kind not in ("image", "image_url", "input_image") and (kind or not named):
        return None
    index = part.get("index")
    return ImageSource(_value(named or part), index if type(index) is int else None)


def _value(image: Any) -> str | bytes | None:
    """Unwrap the objects in which `datasets`, transformers, OpenAI and Anthropic put an image."""
    if isinstance(image, dict):
        if encoded := image.get("base64") or image.get("data"):
            return f"data:;base64,{encoded}"
        inner = (image.get(key) for key in ("bytes", "path", "url", "source"))
        return _value(next(filter(None, inner), None))
    if image is not None and not isinstance(image, str | bytes):
        raise BadRow("has an image that is not a path, a data: URI or bytes")
    return image


def _listed_images(row: Any, fields: Fields) -> tuple[str | None, list[ImageSource]]:
    """Return the name of the row's field of images, if it has one, and the images in it."""
    found = {}
    for name in (*fields.image_names, *VIDEO_FIELDS) if isinstance(row, dict) else ():
        with contextlib.suppress(KeyError):
            found[name] = find_field(row, name)
    videos = [found.pop(name, None) for name in VIDEO_FIELDS]
    if fields.image_names and any(video not in (None, "", "[]", []) for video in videos):
        raise BadRow(_NO_VIDEO)
    for name, value in found.items():
        if isinstance(value, str) and re.fullmatch(r'\s*\[\s*(["{].*)?\]\s*', value, re.S):
            value = parse_json(value, chat=True)  # a table's cell
        if value not in (None, "", []):
            values = list(map(_value, value if isinstance(value, list) else [value]))
            if not all(values):
                raise BadRow(f"has an empty image in '{name}'")
            return name, list(map(ImageSource, values))
    return next(iter(found), None), []


def images_in(messages: Sequence[Message]) -> Iterator[ImageSource]:
    """Yield the images of some messages, in order."""
    for message in messages:
        if isinstance(message["content"], list):
            yield from (part for part in message["content"] if isinstance(part, ImageSource))


def split_at_tags(content: Any) -> Any:
    """Replace each `<image>` in a message's content with a place for an image."""
    parts: list[str | ImageSource] = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, str):
            parts.append(part)
            continue
        for text in filter(None, re.split(f"({IMAGE_TAG})", part)):
            parts.append(ImageSource() if text == IMAGE_TAG else text)
    return parts if any(isinstance(part, ImageSource) for part in parts) else content


def place_images(messages: list[Message], row: Any, fields: Fields) -> list[Message]:
    """Return the messages with the row's listed images in their places."""
    name, listed = _listed_images(row, fields)
    parts = list(images_in(messages))
    if not parts and fields.image_names and (name or any(map(_has_tag_line, messages))):
        messages = [
            message
            if message["role"] == "assistant"
            else message | {"content": split_at_tags(message["content"])}
            for message in messages
        ]
        parts = list(images_in(messages))
    if listed and not parts:
        messages, parts = _before_first_question(messages, listed), listed
    if len(parts) > MAX_IMAGES:
        raise BadRow(f"has {len(parts):,} images, and the limit is {MAX_IMAGES:,}")
    places = [part for part in parts if part.value is None]
    if not places and listed in ([], parts):
        return messages
    indices = [n if place.index is None else place.index for n, place in enumerate(places)]
    if set(indices) != set(range(len(listed))):
        marks = f"{len(places)} {'place' if len(places) == 1 else 'places'} for an image"
        if name is None:
            raise BadRow(f"marks {marks}, and has no 'images'. Name the field with --image-field")
        raise BadRow(f"marks {marks}, and has {len(listed)} in '{name}'")
    images = (listed[index] for index in indices)
    return [_fill_places(message, images) for message in messages]


def _has_tag_line(message: Message) -> bool:
    content = message["content"]
    has_tag = message["role"] == "user" and isinstance(content, str) and IMAGE_TAG in content
    return has_tag and bool(_TAG_ON_ITS_OWN_LINE.search(content))


def _before_first_question(messages: list[Message], images: list[ImageSource]) -> list[Message]:
    """Put the images at the start of the user's first message, as TRL does."""
    for index, message in enumerate(messages):
        if message["role"] == "user":
            with_images = message | {"content": [*images, message["content"]]}
            return [*messages[:index], with_images, *messages[index + 1 :]]
    raise BadRow("has images, and no message of the user's to put them in")


def _fill_places(message: Message, images: Iterator[ImageSource]) -> Message:
    if not isinstance(message["content"], list):
        return message
    content = [
        next(images) if isinstance(part, ImageSource) and part.value is None else part
        for part in message["content"]
    ]
    return message | {"content": content}
