"""Maps our tensors to those of a Hugging Face checkpoint.

Most tensors only change their name. The experts also change their layout: we keep a layer's
experts in `w_in` [E, 2, W, H] (gate, then up) and `w_out` [E, H, W]. Checkpoints on the hub have
three matrices for each expert, and the state dicts of transformers 5 have them stacked as
`gate_up_proj` [E, 2W, H] and `down_proj` [E, H, W]. We read both layouts and write the first.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Shape = tuple[int, ...]

_OUTSIDE_LAYERS = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}


class HFTensor(NamedTuple):
    """A Hugging Face tensor that holds all or part of one of ours.

    `ours[our_index]` equals the rows of `theirs[their_index]` that start at `first_row`.
    """

    name: str
    shape: Shape
    our_index: Shape = ()
    their_index: Shape = ()
    first_row: int = 0


@dataclass(frozen=True)
class TensorNames:
    """What a family calls its tensors. The defaults are the names that most families use."""

    moe_module: str = "mlp"
    """The module of a layer that holds the router and the experts."""
    expert_matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """The names of an expert's gate, up and down projections."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """More prefixes within a layer, from ours to theirs. The longest match applies."""

    def locate(self, name: str, shape: Shape, stored: Collection[str] = ()) -> list[HFTensor]:
        """Return the Hugging Face tensors that hold our tensor `name`.

        `stored` lists the tensors of the checkpoint being read, from which its expert layout is
        detected. Without it, the result has the names of the family's hub checkpoints.
        """
        module, _, rest = name.partition(".")
        if module in _OUTSIDE_LAYERS:
            return [HFTensor(f"{_OUTSIDE_LAYERS[module]}.{rest}", shape)]

        number, _, rest = rest.partition(".")
        layer = f"model.layers.{number}"
        # transformers 5 calls the module "mlp" in every family.
        moe = "mlp" if f"{layer}.mlp.gate.weight" in stored else self.moe_module
        if rest.startswith("moe.experts."):
            experts = f"{layer}.{moe}.experts"
            if f"{experts}.gate_up_proj" in stored:
                return _stacked_experts(experts, shape)
            return self._separate_experts(experts, shape)

        prefixes = {
            "attention_norm.": "input_layernorm.",
            "attention.": "self_attn.",
            "ffn_norm.": "post_attention_layernorm.",
            "ffn.": "mlp.",
            "moe.router.": f"{moe}.gate.",
            "moe.shared.": f"{moe}.shared_experts.",
            **self.renamed,
        }
        prefix = max((one for one in prefixes if rest.startswith(one)), key=len)
        return [HFTensor(f"{layer}.{prefixes[prefix]}{rest.removeprefix(prefix)}", shape)]

    def _separate_experts(self, module: str, shape: Shape) -> list[HFTensor]:
        gate, up, down = self.expert_matrices
        matrices: dict[str, Shape] = {gate: (0,), up: (1,)} if _is_w_in(shape) else {down: ()}
        return [
            HFTensor(f"{module}.{expert}.{matrix}.weight", shape[-2:], (expert, *index))
            for expert in range(shape[0])
            for matrix, index in matrices.items()
        ]


def _stacked_experts(module: str, shape: Shape) -> list[HFTensor]:
    experts = range(shape[0])
    if not _is_w_in(shape):
        return [HFTensor(f"{module}.down_proj", shape, (expert,), (expert,)) for expert in experts]
    width, hidden = shape[-2:]
    stacked = len(experts), 2 * width, hidden
    return [
        HFTensor(f"{module}.gate_up_proj", stacked, (expert, half), (expert,), half * width)
        for expert in experts
        for half in (0, 1)
    ]


def _is_w_in(shape: Shape) -> bool:
    return len(shape) == 4
