"""Images as the encoder takes them, and as the decoder sees them: features and mRoPE positions."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

Grid = tuple[int, int]  # an image's rows and columns of patches


class Placed(Protocol):
    """An image's place in a batch of sequences. Its tokens are consecutive."""

    @property
    def row(self) -> int: ...

    @property
    def start(self) -> int: ...

    @property
    def grid(self) -> Grid: ...


class Image(NamedTuple):
    """An image in a batch of sequences, with its pixels."""

    row: int
    start: int  # the position of its first token
    grid: Grid
    patches: Tensor  # [rows x columns, 3, P, P], uint8. A token's patches are consecutive.


def token_count(grid: Grid, merge_size: int) -> int:
    """Return how many of the decoder's tokens an image takes."""
    return grid[0] * grid[1] // merge_size**2


class ImageFeatures(NamedTuple):
    """The encoder's output for the image tokens among a rank's hidden states [B, S, H]."""

    indices: Tensor  # [N], into B x S
    values: Tensor  # [N, levels, H]

    def embed(self, x: Tensor) -> Tensor:
        """Replace the embeddings of the image tokens."""
        return x.flatten(0, 1).index_copy(0, self.indices, self.values[:, 0].to(x.dtype)).view_as(x)

    def add(self, x: Tensor, level: int) -> Tensor:
        """Add a DeepStack level to the hidden states of the image tokens."""
        values = self.values[:, level].to(x.dtype)
        return x.flatten(0, 1).index_add(0, self.indices, values).view_as(x)


def _coordinates(grid: Grid, merge_size: int) -> Tensor:
    """Return each patch's row and column [patches, 2], in the order of `Image.patches`."""
    cells = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1]))
    windows = cells.view(grid[0] // merge_size, merge_size, -1, merge_size, 2)
    return windows.transpose(1, 2).reshape(-1, 2)


class ImageBatch:
    """One micro-batch of the encoder: the patches of several images, packed without padding.

    Ulysses ranks each take an equal chunk of its tokens. For that alone, up to `ranks - 1` tokens
    of padding follow the images. This is not a dataclass, because FSDP would cast its tensors.
    """

    def __init__(
        self,
        grids: Sequence[Grid],
        patches: Sequence[Tensor],
        merge_size: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """`patches` are on the host. `rank` and `ranks` are those of the Ulysses group."""
        padding = -sum(token_count(grid, merge_size) for grid in grids) % ranks
        if padding:
            grids = [*grids, (merge_size, merge_size * padding)]
            patches = [
                *patches,
                patches[0].new_zeros(merge_size**2 * padding, *patches[0].shape[1:]),
            ]
        self.lengths = [rows * columns for rows, columns in grids]  # of the attention's segments
        self.offsets = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32)
        by_image = [_coordinates(grid, merge_size) for grid in grids]
        self.coordinates = torch.cat(by_image)  # [all patches, 2]
        fractions = [one / one[-1].clamp(min=1) for one in by_image]
        # The local patches, and how far down and across its image each lies, from 0 to 1.
        self.pixels = torch.cat(list(patches)).chunk(ranks)[rank].contiguous()
        self.fractions = torch.cat(fractions).chunk(ranks)[rank]

    def moved(self, move: Callable[[Tensor], Tensor]) -> "ImageBatch":
        """Move the tensors to a device, in place."""
        for name in ("offsets", "coordinates", "pixels", "fractions"):
            setattr(self, name, move(getattr(self, name)))
        return self


def token_indices(images: Iterable[Placed], seq_length: int, merge_size: int) -> Tensor:
    """Return the index into B x S of each of the images' tokens, in order."""
    firsts = [(image.row * seq_length + image.start, image.grid) for image in images]
    return torch.cat(
        [first + torch.arange(token_count(grid, merge_size)) for first, grid in firsts]
    )


def mrope_positions(positions: Tensor, images: Iterable[Placed], merge_size: int) -> Tensor:
    """Return each token's time, height and width for mRoPE (Wang et al., 2024, "Qwen2-VL").

    `positions` [B, S] are on the host, and restart in each document. The result is [B, S, 3]. Text
    has three equal positions. An image's tokens share a time, and count their rows and columns on
    from it. The text after an image goes on from the largest of those.
    """
    within = positions.new_zeros(*positions.shape, 3)
    jumps = torch.zeros_like(positions)  # at an image's last token: the shift of all later ones
    for image in images:
        rows, columns = (side // merge_size for side in image.grid)
        stop = image.start + rows * columns
        cells = F.pad(_coordinates((rows, columns), 1), (1, 0))
        within[image.row, image.start : stop] = cells - torch.arange(rows * columns)[:, None]
        jumps[image.row, stop - 1] = max(rows, columns) - rows * columns
    shifts = jumps.cumsum(1) - jumps
    shifts = shifts - shifts.gather(1, torch.arange(positions.shape[1]) - positions)
    return (positions + shifts)[..., None] + within
