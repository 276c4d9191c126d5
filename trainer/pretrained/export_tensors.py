"""Plans the tensors of an export, and streams their values into safetensors files.

It copies a few million elements at a time, so one process can export any model.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.families.base import Conversion, Family
from meshmoe.models.families.tensor_names import HFTensor
from meshmoe.models.kernels.fp8.cast import E4M3, PLAIN, Dimension, Fp8Cast
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, safetensors_header
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.source import Shape, WeightSource
from meshmoe.trainer.pretrained.tensor_files import TensorFiles
from meshmoe.trainer.stores import Location

_CHUNK_ELEMENTS = 1 << 22
_CAST = Fp8Cast(blockwise=True)


@dataclass(frozen=True)
class OutputTensor:
    """A tensor of the export. With neither `parts` nor `files`, it is all zeros."""

    shape: Shape
    dtype: torch.dtype
    parts: list[tuple[str, HFTensor]] = field(default_factory=list)  # our tensors, and their places
    files: TensorFiles | None = None  # or else the files that hold it, under the same name
    scales_of: "OutputTensor | None" = None  # the FP8 tensor whose block scales it holds

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


OutputTensors = dict[str, OutputTensor]


def plan_tensors(
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, torch.dtype],
    family: Family,
    conversion: Conversion,
    layout: Mapping[str, Shape],
) -> OutputTensors:
    """Return the output tensors that hold our tensors, by their exported names.

    `layout` has tensors of the pretrained model whose spelling and transposition it follows.
    """
    model, tensors = conversion.model, OutputTensors()
    exported_mtp = family.exported_mtp_layers(model)
    left_out = [n for n in model.mtp_layers if n not in exported_mtp]
    prefixes = tuple(f"{module}.{n}." for n in left_out for module in ("layers", "mtp"))
    if not model.vision:
        prefixes += ("vision.",)
    head = "head.weight" if "head.weight" in shapes else "embed.weight"

    def add(name: str, location: HFTensor) -> None:
        output = tensors.setdefault(location.name, OutputTensor(location.shape, dtypes[name]))
        output.parts.append((name, location))

    for name, shape in shapes.items():
        if name.startswith(prefixes):
            continue
        order = next(
            (one for end, one in conversion.row_orders.items() if name.endswith(end)), None
        )
        for location in family.locate(name, shape, model, layout):
            stored = family.as_stored(location, layout)
            add(name, stored if order is None else stored.reordered(order))
    if head != "head.weight" and not model.tie_embeddings:
        add(head, *family.locate("head.weight", shapes[head], model))
    for theirs, ours in family.mtp_copies(exported_mtp).items():
        name = head if ours == "head.weight" else ours
        add(name, HFTensor(theirs, shapes[name]))
    return tensors


def plan_shards(tensors: OutputTensors, max_bytes: int) -> dict[str, OutputTensors]:
    """Group the tensors into files, by file name. A tensor above `max_bytes` gets its own."""
    shards, size = [OutputTensors()], 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.bytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.bytes
    if len(shards) == 1:
        return {hub.WEIGHTS: shards[0]}
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def write_shard(path: Location, tensors: OutputTensors, source: WeightSource) -> None:
    """Write one safetensors file."""
    # The largest dtypes go first, so that every tensor is aligned to its element size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    file = ChecksummedFile(path, safetensors_header(shapes, {}, dtypes))
    for name, tensor in tensors.items():
        in_fp8 = tensor.dtype == E4M3 or tensor.scales_of is not None
        for exact in [_in_fp8(name, tensor, source)] if in_fp8 else _chunks(name, tensor, source):
            rows = exact.to(tensor.dtype).contiguous()
            if tensor.dtype == torch.float16 and (rows.isinf() & exact.isfinite()).any():
                raise UserError(f"{name} has values too large for fp16. Use --dtype bf16.")
            file.append(rows.view(-1).view(torch.uint8).numpy().data)
    file.finish()


def row_chunks(shape: Shape) -> Iterator[range]:
    """Split a tensor's rows into ranges of a few million elements."""
    step = max(1, _CHUNK_ELEMENTS // max(1, math.prod(shape[1:])))
    return (range(first, min(first + step, shape[0])) for first in range(0, shape[0], step))


def read_rows(source: WeightSource, name: str, index: Shape, rows: range) -> Tensor:
    """Return these rows of `tensor[index]`, in fp32."""
    row_shape = source.shapes[name][len(index) + 1 :]
    values = torch.empty(*[1] * len(index), len(rows), *row_shape)
    source.read(name, values, (*index, rows.start, *[0] * len(row_shape)))
    return values.view(len(rows), *row_shape)


def _chunks(name: str, tensor: OutputTensor, source: WeightSource) -> Iterator[Tensor]:
    """Yield the tensor's values in the order in which they are stored."""
    if not tensor.bytes:
        return
    if tensor.files is not None:
        yield from _stored_chunks(name, tensor.shape, tensor.files)
    elif not tensor.parts:
        yield torch.zeros(tensor.shape)
    by_matrix = sorted(tensor.parts, key=lambda part: part[1].their_index)
    for _, group in itertools.groupby(by_matrix, key=lambda part: part[1].their_index):
        parts = list(group)
        shape = parts[0][1].matrix_shape
        if parts[0][1].transposed:  # one expert's matrix
            yield _assemble(parts, range(shape[0]), source).T
        else:
            yield from (_assemble(parts, rows, source) for rows in row_chunks(shape))


def _in_fp8(name: str, tensor: OutputTensor, source: WeightSource) -> Tensor:
    """Return the codes of an FP8 matrix, or their scales."""
    matrix = torch.cat(
        [rows.bfloat16() for rows in _chunks(name, tensor.scales_of or tensor, source)]
    )
    rows, columns = matrix.shape
    quantized = _CAST.quantize(matrix, _blocks_along(columns, -1), _blocks_along(rows, -2))
    return quantized.scales if tensor.scales_of else quantized.codes[:rows, :columns]


def _blocks_along(size: int, dim: int) -> Dimension:
    """Give the blocks of a dimension one scale, if readers would disagree on where they end.

    Without a GPU, transformers takes the blocks to be equal, so it reads 160 rows as 80 and 80.
    """
    if size % FP8_BLOCK == 0 or size % math.ceil(size / FP8_BLOCK):
        return PLAIN
    return Dimension(all_reduce_max=lambda amax: amax.amax(dim, keepdim=True).expand_as(amax))


def _stored_chunks(name: str, shape: Shape, files: TensorFiles) -> Iterator[Tensor]:
    if not shape:
        yield files.read(name, [])
    for rows in row_chunks(shape) if shape else ():
        yield files.read(name, [slice(rows.start, rows.stop), *(slice(0, n) for n in shape[1:])])
    files.close()


def _assemble(parts: list[tuple[str, HFTensor]], rows: range, source: WeightSource) -> Tensor:
    """Gather these rows of one Hugging Face matrix from those of our tensors that it holds."""
    name, location = parts[0]
    if location.rows is None:
        return read_rows(source, name, location.our_index, rows)
    out = torch.zeros(len(rows), *location.matrix_shape[1:])
    for name, location in parts:
        theirs = torch.tensor(location.their_rows)
        ours = ((theirs >= rows.start) & (theirs < rows.stop)).nonzero()[:, 0]
        if len(ours):
            span = range(int(ours[0]), int(ours[-1]) + 1)
            values = read_rows(source, name, location.our_index, span)
            # A conversion may have widened the matrix. Its other rows and columns stay zero.
            filled = out[:, : values.shape[1]] if out.ndim == 2 else out
            filled[theirs[ours] - rows.start] = values[ours - span.start]
    return out
