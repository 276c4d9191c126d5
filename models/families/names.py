"""Where each of our tensors lies among a family's."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import families as known
from meshmoe.models.families.families import Family

Shape = tuple[int, ...]

_OUTER = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_IN_A_LAYER = {
    "attention_norm.": "input_layernorm.",
    "ffn_norm.": "post_attention_layernorm.",
    "attention.q_a_norm.": "self_attn.q_a_layernorm.",
    "attention.kv_a_norm.": "self_attn.kv_a_layernorm.",
    "attention.kv_a_proj.": "self_attn.kv_a_proj_with_mqa.",
    "attention.": "self_attn.",
    "ffn.": "mlp.",
    "moe.router.weight": "{moe}.gate.weight",
    "moe.router.bias": "{moe}.gate.e_score_correction_bias",
    "moe.shared.output_gate.": "{moe}.shared_expert_gate.",
    "moe.shared.": "{moe}.{shared}.",
}


class Part(NamedTuple):
    """Our tensor at `our_index` is their tensor at `their_index`, from the row `first_row` on."""

    name: str
    shape: Shape  # of all of their tensor
    our_index: Shape = ()
    their_index: Shape = ()
    first_row: int = 0


def parts(family: Family, name: str, shape: Shape, present: Collection[str] = ()) -> list[Part]:
    """Under the names of the family's hub checkpoints, unless `present` has transformers 5's."""
    module, _, rest = name.partition(".")
    if module in _OUTER:
        return [Part(f"{_OUTER[module]}.{rest}", shape)]
    number, _, rest = rest.partition(".")
    layer = f"model.layers.{number}"
    moe = "mlp" if f"{layer}.mlp.gate.weight" in present else family.moe_module
    if rest.startswith("moe.experts."):
        return list(_experts(family, f"{layer}.{moe}.experts", shape, present))
    ours = next(prefix for prefix in _IN_A_LAYER if rest.startswith(prefix))
    theirs = _IN_A_LAYER[ours].format(moe=moe, shared=family.shared_module)
    return [Part(f"{layer}.{theirs}{rest.removeprefix(ours)}", shape)]


def _experts(family: Family, module: str, shape: Shape, present: Collection[str]) -> Iterator[Part]:
    experts, (rows, columns) = shape[0], shape[-2:]
    stacked, inward = f"{module}.gate_up_proj" in present, len(shape) == 4
    for expert in range(experts):
        for kind in (0, 1) if inward else (2,):
            index = (expert, kind) if inward else (expert,)
            if not stacked:
                name = f"{module}.{expert}.{family.expert_matrices[kind]}.weight"
                yield Part(name, (rows, columns), index)
            elif inward:
                whole = experts, 2 * rows, columns
                yield Part(f"{module}.gate_up_proj", whole, index, (expert,), kind * rows)
            else:
                yield Part(f"{module}.down_proj", shape, index, (expert,))


def blanks(family: Family, model: ModelConfig) -> dict[str, Shape]:
    """Tensors that the family always has, and this model lacks. Zeros there change nothing."""
    hidden, ours = model.hidden_size, dict[str, Shape]()
    if family is known.DEEPSEEK_V3 and not model.moe.router.has_bias:
        ours["router.bias"] = (model.moe.num_experts,)
    if family.shared_module and not model.shared_width:
        ours |= {f"shared.{name}_proj.weight": (0, hidden) for name in ("gate", "up")}
        ours["shared.down_proj.weight"] = (hidden, 0)
        if family is known.QWEN2_MOE:
            ours["shared.output_gate.weight"] = (1, hidden)
    return {
        parts(family, f"layers.{layer}.moe.{name}", shape)[0].name: shape
        for layer in model.moe_layers
        for name, shape in ours.items()
    }
