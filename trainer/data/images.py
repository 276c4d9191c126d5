"""The images of a prepared corpus: an index in memory, and compressed files on disk.

The index says where each image's tokens lie and how large its grid is. That is enough for every
rank to know all the images of a global batch, and so to balance them without communication. Only
the rank that encodes an image reads and decodes it.
"""

import bisect
import functools
import hashlib
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshmoe.trainer.data import background
from meshmoe.trainer.data.arrays import DamagedData, DiskArray
from meshmoe.trainer.data.pixels import BadImage, Grid, ImageSettings, open_image, to_patches
from meshmoe.trainer.data.remote import RemotePath
from meshmoe.trainer.errors import UserError

# An entry of the index, which docs/data-format.md specifies.
IMAGE_RECORD = np.dtype(
    [
        ("start", "<i8"),  # the offset of its first token
        ("offset", "<i8"),  # of its file, in the shard's images
        ("size", "<u4"),
        ("crc32", "<u4"),
        ("rows", "<u4"),
        ("columns", "<u4"),
    ]
)


class ImageShard(NamedTuple):
    """The images of one shard. Both arrays are of bytes."""

    first_token: int  # the shard's offset in the corpus
    records: DiskArray
    files: DiskArray


class ImageStore:
    """All the images of one source, numbered in the order of their tokens."""

    def __init__(self, settings: ImageSettings, shards: Sequence[ImageShard]) -> None:
        self.settings, self._shards = settings, shards
        self.is_remote = any(isinstance(shard.files.path, RemotePath) for shard in shards)
        counts = (len(shard.records) // IMAGE_RECORD.itemsize for shard in shards)
        self._first_images = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._first_images[-1]

    @functools.cached_property
    def _index(self) -> dict[str, np.ndarray]:
        """Each field of the records as a contiguous array, with `start` counted over all shards."""
        each = background.map_concurrently if self.is_remote else map
        records = list(each(lambda shard: shard.records[:].view(IMAGE_RECORD), self._shards))
        names = IMAGE_RECORD.names or ()
        index = {name: np.concatenate([part[name] for part in records]) for name in names}
        first_tokens = [shard.first_token for shard in self._shards]
        index["start"] += np.repeat(first_tokens, np.diff(self._first_images))
        return index

    @property
    def starts(self) -> np.ndarray:
        """The offset of each image's first token, in ascending order."""
        return self._index["start"]

    def grids(self, numbers: np.ndarray) -> np.ndarray:
        """Return the rows and columns of patches of these images, as `[N, 2]`."""
        sides = [self._index[name][numbers] for name in ("rows", "columns")]
        return np.stack(sides, axis=1).astype(np.int64)

    def within(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of each image that begins in a span of tokens, and its span's index."""
        firsts, ends = self.starts.searchsorted(starts), self.starts.searchsorted(stops)
        counts = ends - firsts
        spans = np.repeat(np.arange(len(counts)), counts)
        return np.arange(len(spans)) + (ends - counts.cumsum())[spans], spans

    def outside_images(self, stops: np.ndarray) -> np.ndarray:
        """Move each offset that lies inside an image back to that image's start."""
        previous = np.maximum(self.starts.searchsorted(stops) - 1, 0)
        starts = self.starts[previous]
        ends = starts + self.grids(previous).prod(axis=1) // self.settings.merge_size**2
        return np.where((starts < stops) & (stops < ends), starts, stops)

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of each image's place, grid and checksum, however the corpus is sharded."""
        digest = hashlib.sha256(str(self.settings.patch_size).encode())
        for name in ("start", "crc32", "rows", "columns"):
            digest.update(self._index[name].data)
        return digest.digest()

    def read(self, number: int) -> bytes:
        """Return an image's file, verified against its checksum."""
        files = self._files_of(number)
        offset, size, crc = (int(self._index[name][number]) for name in ("offset", "size", "crc32"))
        data = files[offset : offset + size].tobytes()
        if zlib.crc32(data) != crc:
            raise DamagedData(
                f"{files.path} is damaged: the image at byte {offset:,} fails its checksum. "
                f"{files.remedy}."
            )
        return data

    def prefetch(self, number: int) -> None:
        """Start to fetch an image's file, if it is remote."""
        offset, size = (int(self._index[name][number]) for name in ("offset", "size"))
        self._files_of(number).prefetch(offset, offset + size)

    def patches(self, number: int, grid: Grid) -> np.ndarray:
        """Read and decode an image."""
        try:
            return to_patches(open_image(self.read(number)), grid, self.settings)
        except BadImage as error:  # it was prepared with a Pillow that has other decoders
            path = self._files_of(number).path
            raise DamagedData(f"An image in {path} {error}. Upgrade Pillow.") from None

    def _files_of(self, number: int) -> DiskArray:
        return self._shards[bisect.bisect_right(self._first_images, number) - 1].files


class ImageRef(NamedTuple):
    """An image in a batch of rows, which has not been read yet."""

    row: int  # among the rows that were asked for
    start: int  # the position in that row of its first token. The others follow it.
    grid: Grid
    store: ImageStore
    number: int  # in the store

    def patches(self) -> np.ndarray:
        """Read and decode it, as uint8 `[rows * columns, 3, P, P]`. Any thread may call this."""
        return self.store.patches(self.number, self.grid)


def describe_images(
    grids: np.ndarray, settings: ImageSettings, counts: np.ndarray | None = None
) -> str:
    """Describe images by their grids `[N, 2]`, each of which occurs once, or `counts` times."""
    total = len(grids) if counts is None else counts.sum()
    tokens = grids.prod(axis=1) // settings.merge_size**2
    mean = np.average(tokens, weights=counts)
    smallest, largest = (
        f"{width} x {height}"
        for height, width in grids[[tokens.argmin(), tokens.argmax()]] * settings.patch_size
    )
    return (
        f"{total:,} image{'' if total == 1 else 's'}, from {smallest} to {largest} pixels: "
        f"{tokens.min():,} to {tokens.max():,} tokens, {mean:,.1f} on average"
    )


def common_settings(stores: dict[str, ImageStore]) -> ImageSettings | None:
    """Return the settings of the first store, and refuse any other that one model cannot take.

    The stores are keyed by their names in messages. Their ranges of pixels may differ.
    """
    for (name, store), (other_name, other) in itertools.pairwise(stores.items()):
        for key in ("patch_size", "merge_size", "image_token_id"):
            ours, theirs = getattr(store.settings, key), getattr(other.settings, key)
            if ours != theirs:
                raise UserError(
                    f"{name} was prepared with {key} {ours}, and {other_name} with {theirs}. A "
                    "model has one: prepare them with the same."
                )
    return next((store.settings for store in stores.values()), None)
