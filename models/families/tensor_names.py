"""Maps our tensors to those of a Hugging Face checkpoint.

Most tensors only change their name. The experts also change their layout: we keep a layer's
experts in `w_in` [E, 2, W, H] (gate, then up) and `w_out` [E, H, W]. Most checkpoints on the hub
have three matrices for each expert, and the state dicts of transformers 5 have them stacked as
`gate_up_proj` [E, 2W, H] and `down_proj` [E, H, W]. We read both, and write the hub's layout.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Shape = tuple[int, ...]
Names = str | tuple[str, ...]  # the hub's spelling, and then any others that we read

_IN_LAYER: dict[str, Names] = {
    "attention_norm.": "input_layernorm.",
    "attention.": "self_attn.",
    "ffn_norm.": "post_attention_layernorm.",
    "ffn.": "mlp.",
    "moe.router.": "{moe}.gate.",
    "moe.shared.": "{moe}.shared_experts.",
}


class HFTensor(NamedTuple):
    """A Hugging Face tensor that holds all or part of one of ours.

    Row i of `ours[our_index]` is row `rows[i]` of `theirs[their_index]`, or of its transpose.
    """

    name: str
    shape: Shape
    our_index: Shape = ()
    their_index: Shape = ()
    rows: Sequence[int] | None = None  # None: the same rows
    transposed: bool = False

    @property
    def matrix_shape(self) -> Shape:
        """The shape of `theirs[their_index]`, after any transpose."""
        shape = self.shape[len(self.their_index) :]
        return shape[::-1] if self.transposed else shape

    @property
    def their_rows(self) -> Sequence[int]:
        return range(self.matrix_shape[0]) if self.rows is None else self.rows

    def reordered(self, order: Sequence[int]) -> "HFTensor":
        """Permute each consecutive group of our rows: row i takes the place of row `order[i]`."""
        rows = self.their_rows
        starts = range(0, len(rows), len(order))
        return self._replace(rows=[rows[start + row] for start in starts for row in order])


class MtpNames(NamedTuple):
    """Where a family keeps MTP layers. `{layer}` counts on from the decoder's, `{depth}` from 0."""

    config_key: str  # their number
    block: str
    ends: Mapping[str, str]  # from our modules in `MtpEnds`
    copies: Mapping[str, str]  # each layer's copies of our `embed.weight` and `head.weight`
    max_layers: int | None = None


@dataclass(frozen=True)
class TensorNames:
    """What a family calls its tensors. The defaults are the names that most families use."""

    moe_module: str = "mlp"
    """The module of a layer that holds the router and the experts."""
    loaded_moe_module: str = "mlp"
    """The same module's name once transformers has loaded the model."""
    expert_matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """The names of an expert's gate, up and down projections. Empty: the hub stacks them too."""
    stacked: tuple[tuple[str, str], ...] = (
        ("{moe}.experts.gate_up_proj", "{moe}.experts.down_proj"),
    )
    """The spellings of the stacked `w_in` and `w_out`."""
    renamed: Mapping[str, Names] = field(default_factory=dict)
    """More prefixes within a layer, from ours to theirs. The longest match applies."""
    roots: tuple[str, ...] = ("model", "model.language_model")
    """The spellings of the module that holds the embedding, the layers and the final norm."""
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    mtp: MtpNames | None = None

    def locate(
        self, name: str, shape: Shape, num_layers: int, stored: Collection[str] = ()
    ) -> list[HFTensor]:
        """Return the Hugging Face tensors that hold our tensor `name`.

        `stored` lists the tensors of the checkpoint being read, from which its spelling and expert
        layout are detected. Without it, the result has the names of the family's hub checkpoints.
        """
        module, _, rest = name.partition(".")
        if module == "head":
            return [HFTensor(f"lm_head.{rest}", shape)]
        if module in ("embed", "norm"):
            theirs = self.embedding if module == "embed" else self.final_norm
            return [HFTensor(f"{self.root(stored)}.{theirs}.{rest}", shape)]

        number, _, rest = rest.partition(".")
        if module == "mtp":
            assert self.mtp is not None
            end, _, attribute = rest.rpartition(".")
            return [HFTensor(f"{self.mtp.ends[end].format(layer=number)}.{attribute}", shape)]
        layer = self.layer(int(number), num_layers, stored)
        if rest.startswith("moe.experts."):
            return self._experts(layer, shape, stored)
        prefixes = _IN_LAYER | dict(self.renamed)
        prefix = max((one for one in prefixes if rest.startswith(one)), key=len)
        spellings = self._spellings(layer, prefixes[prefix], rest.removeprefix(prefix))
        return [HFTensor(next((one for one in spellings if one in stored), spellings[0]), shape)]

    def root(self, stored: Collection[str]) -> str:
        """Return the name of the module that holds the text model, without its head."""
        found = (root for root in self.roots if f"{root}.{self.embedding}.weight" in stored)
        return next(found, self.roots[0])

    def root_in_transformers(self, *, wrapped: bool) -> str:
        """Return that module's name in a loaded model, which may be multimodal."""
        return "model.language_model" if wrapped else "model"

    def stack_in_transformers(self, layer: str, *, is_w_in: bool) -> str:
        """Return the name of a layer's stacked `w_in` or `w_out` in a loaded model."""
        return f"{layer}.{self.stacked[-1][not is_w_in].format(moe=self.loaded_moe_module)}"

    def layer(self, number: int, num_layers: int, stored: Collection[str]) -> str:
        """Return the name of a layer's module."""
        if number >= num_layers and self.mtp is not None:
            return self.mtp.block.format(layer=number, depth=number - num_layers)
        return f"{self.root(stored)}.layers.{number}"

    def _spellings(self, layer: str, names: Names, suffix: str = "") -> list[str]:
        # transformers 5 calls the module of the experts "mlp" in most families.
        return [
            f"{layer}.{name.format(moe=moe)}{suffix}"
            for moe in (self.moe_module, "mlp")
            for name in ((names,) if isinstance(names, str) else names)
        ]

    def _experts(self, layer: str, shape: Shape, stored: Collection[str]) -> list[HFTensor]:
        is_w_in = len(shape) == 4
        spellings = self._spellings(layer, tuple(pair[not is_w_in] for pair in self.stacked))
        if (name := next((one for one in spellings if one in stored), None)) is not None:
            return _stacked_experts(name, shape)
        if not self.expert_matrices:
            return _stacked_experts(spellings[0], shape)
        *inputs, down = self.expert_matrices
        matrices = {one: (part,) for part, one in enumerate(inputs)} if is_w_in else {down: ()}
        module = f"{layer}.{self.moe_module}.experts"
        return [
            HFTensor(f"{module}.{expert}.{matrix}.weight", shape[-2:], (expert, *index))
            for expert in range(shape[0])
            for matrix, index in matrices.items()
        ]


def _stacked_experts(name: str, shape: Shape) -> list[HFTensor]:
    if len(shape) == 3:
        return [HFTensor(name, shape, (expert,), (expert,)) for expert in range(shape[0])]
    experts, parts, width, hidden = shape
    stacked = experts, parts * width, hidden
    return [
        HFTensor(name, stacked, (expert, part), (expert,), range(part * width, (part + 1) * width))
        for expert in range(experts)
        for part in range(parts)
    ]


def packed_rows(sizes: Sequence[int], part: int, groups: int = 1) -> list[int]:
    """Return one part's rows of a fused matrix, in which each of `groups` holds all the parts.

    `sizes` are the parts' rows over all groups.
    """
    first, count, stride = sum(sizes[:part]) // groups, sizes[part] // groups, sum(sizes) // groups
    return [group * stride + first + row for group in range(groups) for row in range(count)]


def rope_order(size: int, rotated: int, *, interleaved: bool) -> list[int]:
    """Return where a family keeps each element of our heads, which pair i with i + size / 2.

    It rotates the first `rotated` elements. It pairs neighbours, or those half of that apart.
    """
    half, middle = rotated // 2, (size + rotated) // 2
    firsts, seconds = range(half), range(half, rotated)
    if interleaved:
        firsts, seconds = range(0, rotated, 2), range(1, rotated, 2)
    return [*firsts, *range(rotated, middle), *seconds, *range(middle, size)]
