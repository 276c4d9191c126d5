"""Reads boxes of the tensors in safetensors files, and widens block-scaled FP8."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshmoe.trainer.errors import UserError

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_FP8, _SCALE = ("F8_E4M3", "F8_E5M2"), "_scale_inv"


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    def __init__(self, paths: Sequence[Path], block: Sequence[int] | None) -> None:
        """`block` is the rows and columns of an FP8 matrix that share a scale."""
        self._block, found = block, dict[str, Stored]()
        self._open: tuple[Path, Any] | None = None
        for path in paths:
            with self._opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    if name in found:
                        raise UserError(f"{name} is in both {found[name].file} and {path.name}.")
                    header = file.get_slice(name)
                    found[name] = Stored(path, tuple(header.get_shape()), header.get_dtype())
        narrow = (name for name, stored in found.items() if stored.dtype in _FP8)
        self._scales = {name: found.pop(name + _SCALE, None) for name in list(narrow)}
        self.tensors = found

    def fault(self, name: str) -> str | None:
        """Why its numbers cannot be read, if they cannot."""
        stored = self.tensors[name]
        if name not in self._scales:
            return None if stored.dtype in FLOATS else f"{name} holds {stored.dtype}, not floats"
        if (scale := self._scales[name]) is None or self._block is None:
            return f"{name} is FP8, and has no {name}{_SCALE} or no weight_block_size"
        blocks = (-(-size // n) for size, n in zip(stored.shape[-2:], self._block, strict=False))
        if scale.shape != (wanted := (*stored.shape[:-2], *blocks)):
            return (
                f"{name}{_SCALE} has the shape {list(scale.shape)}, and should have {list(wanted)}"
            )
        return None

    def read(self, name: str, box: Sequence[slice]) -> Tensor:
        values = self._slice(self.tensors[name].file, name, box)
        if (scale := self._scales.get(name)) is None or self._block is None:
            return values
        scales = self._slice(scale.file, name + _SCALE, box[:-2]).float()
        for dim, span, size in zip((-2, -1), box[-2:], self._block, strict=True):
            scales = scales.index_select(dim, torch.arange(span.start, span.stop) // size)
        return scales.mul_(values.float())

    def _slice(self, path: Path, name: str, box: Sequence[slice]) -> Tensor:
        with self._opened(path) as file:
            return file.get_slice(name)[tuple(box) or slice(None)]

    def close(self) -> None:
        """Gives back the pages that were read."""
        self._open = None

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            if self._open is None or self._open[0] != path:
                self._open = path, safe_open(path, "pt")
            yield self._open[1]
        except FileNotFoundError:
            raise UserError(f"{path} is missing, and the model's index lists it.") from None
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"{path} is cut short, or is no safetensors file ({error}). Fetch it again. "
                "In a git clone, run `git lfs pull`."
            ) from None
