"""Turns an image file into the patches that a vision encoder takes.

The encoder sees an image at about its own resolution, as in Wang et al. (2024), "Qwen2-VL". Each
side is resized to a whole number of merge windows, and each window of `merge_size` x `merge_size`
patches becomes one token of the decoder. The patches equal those of transformers'
`Qwen2VLImageProcessorPil`, but stay uint8: the model normalises them on its device.

    image = open_image(read_image_file(path))
    patches = to_patches(image, grid_for(*image.size, settings), settings)

Pillow is imported late, because most commands never need it.
"""

import functools
import io
import math
import re
import stat
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

Grid = tuple[int, int]  # rows and columns of patches

MAX_FILE_BYTES, MAX_IMAGE_PIXELS = 250_000_000, 128_000_000
MAX_ASPECT_RATIO = 200  # as in transformers

# Pillow knows more formats, but some are obscure, and for EPS it runs another program.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000"
_VIDEO = "is a video, and video is not supported. Give frames of it as images"
_OTHER_FILES = {
    rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)": "is HEIC. Convert it to JPEG",
    rb"....ftyp(?!avi[fs])|\x1a\x45\xdf\xa3|RIFF....AVI ": _VIDEO,
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the image with `git lfs pull`",
    rb"\Z": "is empty",
}


class BadImage(Exception):
    """An image cannot be used. The message completes a sentence that starts with its name."""


@dataclass(frozen=True)
class ImageSettings:
    """How images are resized and split into patches, and which token stands for them."""

    patch_size: int
    merge_size: int
    min_pixels: int
    max_pixels: int
    image_token_id: int

    def count_tokens(self, grid: Grid) -> int:
        """Return how many of the decoder's tokens an image takes."""
        return grid[0] * grid[1] // self.merge_size**2


def read_image_file(path: Path) -> bytes:
    """Return a file's bytes, or raise `BadImage`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadImage("is not a file")
        _require_file_size(status.st_size)
        return path.read_bytes()
    except FileNotFoundError:
        raise BadImage("does not exist") from None
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise BadImage("is not a valid path") from None


def _require_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Scale it down")


def open_image(data: bytes) -> "Image":
    """Decode an image file as upright RGB, or raise `BadImage`. An animation gives its first frame.

    The limits are checked on the header, before any pixel is decoded.
    """
    from PIL import Image, ImageOps

    _require_file_size(len(data))
    try:
        image = Image.open(io.BytesIO(data), formats=_known_formats())
        _require_shape(*image.size)
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"has over {MAX_IMAGE_PIXELS:,} pixels, the limit. Scale it down") from None
    except Image.UnidentifiedImageError:
        known = (text for magic, text in _OTHER_FILES.items() if re.match(magic, data, re.S))
        unknown = f"is damaged, or is none of {', '.join(_known_formats())}"
        raise BadImage(next(known, unknown)) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise BadImage(f"is damaged: {str(error).rstrip('.') or type(error).__name__}") from None


@functools.cache
def _known_formats() -> tuple[str, ...]:
    """Load Pillow's decoders, and return those of `_FORMATS` that this version has."""
    from PIL import Image

    # It warns of large images, which have a limit here, and of metadata that is not used.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _require_shape(width: int, height: int) -> None:
    size = f"is {width:,} x {height:,} pixels"
    if width * height > MAX_IMAGE_PIXELS:
        raise BadImage(f"{size}, and the limit is {MAX_IMAGE_PIXELS:,} in all. Scale it down")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(f"{size}, and the limit on the aspect ratio is {MAX_ASPECT_RATIO}. Pad it")


def _to_rgb(image: "Image") -> "Image":
    """Convert to 8-bit RGB, with white behind any transparency."""
    from PIL import Image

    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise BadImage("has signed or 32-bit pixels, whose range is unknown. Save it as PNG")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if "A" in image.getbands() or image.info.get("transparency") is not None:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def grid_for(width: int, height: int, settings: ImageSettings) -> Grid:
    """Return the rows and columns of patches that an image is resized to.

    Each side is rounded to whole merge windows. If the area is then outside the settings' range,
    both sides are first scaled to that bound. This is transformers' `smart_resize`.
    """
    window, area = settings.patch_size * settings.merge_size, width * height
    rows, columns = (round(side / window) for side in (height, width))
    if rows * columns * window**2 > settings.max_pixels:
        shrink = math.sqrt(area / settings.max_pixels)
        rows, columns = (max(1, math.floor(side / shrink / window)) for side in (height, width))
    elif rows * columns * window**2 < settings.min_pixels:
        grow = math.sqrt(settings.min_pixels / area)
        rows, columns = (math.ceil(side * grow / window) for side in (height, width))
    return rows * settings.merge_size, columns * settings.merge_size


def to_patches(image: "Image", grid: Grid, settings: ImageSettings) -> np.ndarray:
    """Resize an RGB image to its grid, and return uint8 patches `[rows * columns, 3, P, P]`.

    The merge windows are in row-major order, and so are the patches within each.
    """
    from PIL.Image import Resampling

    (rows, columns), patch, merge = grid, settings.patch_size, settings.merge_size
    pixels = np.asarray(image.resize((columns * patch, rows * patch), Resampling.BICUBIC))
    windows = pixels.reshape(rows // merge, merge, patch, columns // merge, merge, patch, 3)
    return windows.transpose(0, 3, 1, 4, 6, 2, 5).copy().reshape(-1, 3, patch, patch)
