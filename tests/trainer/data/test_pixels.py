"""Image files as people save them, and their patches against transformers'."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from meshmoe.trainer.data.pixels import BadImage, ImageSettings, grid_for, open_image, to_patches
from meshmoe.trainer.data.processor import preprocessor_file, read_image_settings
from meshmoe.trainer.errors import UserError
from tests.images import noise, saved

SETTINGS = ImageSettings(4, 2, 16 * 16, 48 * 48, 0)


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "CMYK", "P", "RGBA", "LA"])
def test_patches_equal_those_of_transformers(mode, tmp_path):
    (tmp_path / "preprocessor_config.json").write_bytes(preprocessor_file(SETTINGS, {}))
    processor = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    for size in ((32, 24), (5, 7), (131, 77), (300, 9)):
        image = noise(*size).convert(mode)
        if "A" in mode:
            image.putalpha(noise(*size, seed=1).convert("L"))
        data = saved(image, "JPEG" if mode == "CMYK" else "PNG")
        theirs = processor(Image.open(io.BytesIO(data)))
        grid = grid_for(*size, SETTINGS)
        ours = to_patches(open_image(data), grid, SETTINGS)
        assert ours.dtype == np.uint8 and [1, *grid] == list(theirs["image_grid_thw"][0])
        repeated = np.stack([ours / 127.5 - 1] * 2, axis=2).reshape(len(ours), -1)
        np.testing.assert_allclose(repeated, theirs["pixel_values"], atol=1e-6)


def test_grids_equal_those_of_transformers():
    for settings in (ImageSettings(16, 2, 65536, 1 << 20, 0), ImageSettings(7, 3, 900, 5000, 0)):
        patch, limits = settings.patch_size, (settings.min_pixels, settings.max_pixels)
        for width, height in np.random.default_rng(0).integers(12, 2400, (5000, 2)).tolist():
            sides = smart_resize(height, width, patch * settings.merge_size, *limits)
            assert grid_for(width, height, settings) == (sides[0] // patch, sides[1] // patch)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_a_photo_is_turned_upright(kind):
    upright, exif = noise(3, 2).resize((48, 32)), Image.Exif()
    exif[0x0112] = 6
    data = saved(upright.rotate(90, expand=True), kind, exif=exif)
    assert np.abs(np.asarray(open_image(data), int) - np.asarray(upright)).mean() < 6


def test_16_bit_grey_transparent_palettes_and_animations():
    grey = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    for kind in ("PNG", "TIFF"):
        assert np.asarray(open_image(saved(grey, kind)))[0, :, 0].tolist() == [0, 128, 255]
    red, blue = (Image.new("RGB", (4, 4), colour).convert("P") for colour in ("red", "blue"))
    clear = saved(red, "PNG", transparency=red.getpixel((0, 0)))
    assert open_image(clear).getpixel((0, 0)) == (255, 255, 255)
    animation = saved(red, "GIF", save_all=True, append_images=[blue])
    assert open_image(animation).getpixel((0, 0)) == (255, 0, 0)


def claiming(width, height):
    """Return a small PNG file whose header gives this size."""
    data, header = saved(noise(2, 2)), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD_FILES = {
    "is empty": b"",
    "is damaged, or is none of JPEG, PNG": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    "is damaged: image file is truncated": saved(noise(64, 64), "JPEG")[:-900],
    "is 12,000 x 12,000 pixels, and the limit is 128,000,000": claiming(12_000, 12_000),
    "has over 128,000,000 pixels": claiming(100_000, 100_000),
    "aspect ratio is 200": saved(noise(402, 2)),
    "video is not supported": b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
    "is HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "range is unknown": saved(Image.new("F", (2, 2)), "TIFF"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("message", BAD_FILES)
def test_what_is_wrong_with_a_file_is_named(message):
    with pytest.raises(BadImage, match=message):
        open_image(BAD_FILES[message])


def test_settings_are_read_as_transformers_reads_them():
    def read(config, name="preprocessor_config.json", **overrides):
        return read_image_settings({name: json.dumps(config).encode()}, "model", 9, **overrides)

    config = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 1 << 24}}
    assert read(config) == ImageSettings(16, 2, 65536, 1 << 24, 9)
    assert read({"image_processor": config}, "processor_config.json") == read(config)
    assert read(config | {"max_pixels": 99_999}) == ImageSettings(16, 2, 65536, 99_999, 9)
    assert read(config, max_pixels=4096, merge_size=None) == ImageSettings(16, 2, 4096, 4096, 9)
    for change, message in (
        ({"patch_size": "16"}, "not a positive integer"),
        ({"max_pixels": 5}, "one token covers 1,024"),
        ({"image_processor_type": "SiglipImageProcessor"}, "has a SiglipImageProcessor"),
    ):
        with pytest.raises(UserError, match=message):
            read(config | change)
