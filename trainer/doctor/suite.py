"""Lists the kernel and ring attention checks of `meshmoe doctor`, and their shapes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from meshmoe.models.config import RouterConfig
from meshmoe.models.config.fields import Precision
from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.trainer.checks.candidates import BACKEND, FP8, KERNELS, OPTIMIZER, key_obstacle
from meshmoe.trainer.checks.case import Case
from meshmoe.trainer.checks.cases.adapted_experts import AdaptedExpertsCase
from meshmoe.trainer.checks.cases.attention import AttentionCase, ImageAttentionCase, RingTileCase
from meshmoe.trainer.checks.cases.dense import LossCase, MatmulCase
from meshmoe.trainer.checks.cases.experts import ExpertsCase, ExpertsStepCase
from meshmoe.trainer.checks.cases.fp8 import (
    Fp8ExpertsCase,
    Fp8GroupedCase,
    Fp8MatmulCase,
    Fp8MlpCase,
)
from meshmoe.trainer.checks.cases.linear_attention import LinearAttentionCase
from meshmoe.trainer.checks.cases.norms import NormCase, RopeCase
from meshmoe.trainer.checks.cases.optimizer import MuonCase, RoundedUpdateCase, UpdateCase
from meshmoe.trainer.checks.cases.routing import PermuteCase, RouterCase
from meshmoe.trainer.checks.check import KernelCheck
from meshmoe.trainer.doctor.collectives import RingCheck, ring_size

MATMUL = "matmul"


class Sizes(NamedTuple):
    """The model dimensions from which the cases are built."""

    length: int
    hidden: int
    width: int
    experts: int
    top_k: int
    heads: int
    head_size: int
    vocabulary: int


# On a GPU, about one rank's shard of Qwen3-30B-A3B. No length is a multiple of a tile.
_GPU = Sizes(2040, 2048, 768, 16, 8, 16, 128, 50_257)
_CPU = Sizes(72, 64, 48, 6, 2, 4, 16, 301)


def sizes_for(device_type: str) -> Sizes:
    return _CPU if device_type == "cpu" else _GPU


def matmul_case(device_type: str) -> MatmulCase:
    return MatmulCase(256 if device_type == "cpu" else 4096)


def _attention_cases(sizes: Sizes, length: int) -> dict[str, AttentionCase]:
    heads, size = sizes.heads, sizes.head_size
    gqa = AttentionCase(2, length, heads, max(2, heads // 8), size, size)
    return {
        "GQA": gqa,
        "MLA": replace(gqa, kv_heads=heads, head_size=size * 3 // 2),
        "window": replace(gqa, window=length // 3 + 1),
        "documents": replace(gqa, documents=True),
        "documents, window": replace(gqa, documents=True, window=length // 3 + 1),
    }


def _cases(sizes: Sizes) -> Iterator[tuple[str, str | None, dict[str, Case]]]:
    """Yield each operation's name, the key that chooses its kernel, and its cases by name."""
    tokens, hidden = 2 * sizes.length, sizes.hidden
    even = ExpertsCase(2 * tokens, hidden, sizes.width, sizes.experts, sizes.top_k)
    yield (
        "experts",
        BACKEND,
        {
            "even": even,
            "uneven, some empty": replace(even, load="uneven", ranks=2),
            "a step": ExpertsStepCase(**vars(replace(even, load="uneven"))),
            "all empty": replace(even, load="none"),
            "GELU, no gate": replace(even, load="uneven", gated=False, activation="gelu"),
            "squared ReLU": replace(even, gated=False, activation="relu2"),
            "tanh GELU": replace(even, activation="gelu_tanh"),
            "clamp, bias": replace(even, load="uneven", activation="clamped_swiglu", bias=True),
            "LoRA": AdaptedExpertsCase(**vars(replace(even, load="uneven"))),
            "LoRA, NF4": AdaptedExpertsCase(**vars(even), rank=4, nf4=True),
        },
    )
    attention = _attention_cases(sizes, sizes.length)
    ring = {f"ring, {name}": replace(attention[name], ring=True) for name in ("GQA", "window")}
    ring["ring, other rank"] = RingTileCase(**vars(ring["ring, GQA"]))
    attention["sinks"] = replace(attention["GQA"], sinks=True)
    attention["sinks, documents, window"] = replace(attention["documents, window"], sinks=True)
    attention["images"] = ImageAttentionCase(
        2, min(sizes.length, 1024), 4, 4, 72, 72, documents=True
    )
    yield "attention", "kernels.attention", {**attention, **ring}
    length, size = min(sizes.length, 200), sizes.head_size
    delta = LinearAttentionCase(2, length, 2, 4, size, size, delta_rule=True)
    mamba = replace(delta, value_size=size // 2, delta_rule=False)
    recurrences: dict[str, Case] = {
        "delta rule": delta,
        "delta rule, documents": replace(delta, documents=True),
        "Mamba-2": mamba,
        "Mamba-2, documents": replace(mamba, documents=True),
    }
    yield "linear_attention", "kernels.linear_attention", recurrences
    norm = NormCase(tokens, hidden)
    yield "norm", "kernels.norm", {"": norm, "residual": replace(norm, residual=True)}
    rope = RopeCase(2, sizes.length, sizes.heads, 2, sizes.head_size)
    yield "rope", "kernels.rope", {"": replace(rope, qk_norm=False), "QK norm": rope}
    softmax = RouterCase(2, sizes.length, hidden, 4 * sizes.experts, sizes.top_k, RouterConfig())
    groups = RouterConfig("sigmoid", scale=2.5, num_groups=4, top_groups=2, bias=True)
    routers: dict[str, Case] = {"softmax": softmax, "groups": replace(softmax, router=groups)}
    yield "router", "kernels.router", routers
    permute = PermuteCase(tokens, hidden, sizes.experts, 4, sizes.top_k, uneven=True)
    yield "permute", "kernels.permute", {"": permute}
    loss = LossCase(tokens, hidden, sizes.vocabulary)
    yield "loss", "kernels.loss", {"": loss, "sharded vocabulary": replace(loss, sharded=True)}
    shape = sizes.width, hidden
    rules = {"AdamW": UpdateCase("adamw", *shape), "SGD": UpdateCase("sgd", *shape)}
    yield "optimizer", None, {**rules, "Muon": MuonCase(*shape)}
    rounded: dict[str, Case] = {
        "AdamW, bf16": RoundedUpdateCase("adamw", *shape, "bf16", "fp32"),
        "AdamW, int8, bf16 master": RoundedUpdateCase("adamw", *shape, "int8", "bf16"),
        "SGD, bf16 master": RoundedUpdateCase("sgd", *shape, "fp32", "bf16"),
        "Muon, int8": RoundedUpdateCase("nesterov", *shape, "int8", "fp32"),
    }
    yield "rounded_update", OPTIMIZER, rounded


def _fp8_cases(sizes: Sizes, fp8: str) -> Iterator[tuple[str, str | None, dict[str, Case]]]:
    """Yield the same for FP8. The experts run with `fp8` as the value of `kernels.fp8`."""
    tokens, hidden, width = 2 * sizes.length, sizes.hidden, sizes.width
    whole = [math.ceil(size / FP8_BLOCK) * FP8_BLOCK for size in (hidden, width)]
    dense, routed = dict[str, Case](), dict[str, Case]()
    for recipe, blockwise in ("rows", False), ("blocks", True):
        dense[recipe] = Fp8MatmulCase(tokens, hidden, width + 8, blockwise)
        dense[f"{recipe}, fused casts"] = Fp8MlpCase(tokens, whole[0], whole[1], blockwise)
        shape = tokens, hidden, width, sizes.experts, sizes.top_k
        routed[recipe] = Fp8ExpertsCase(*shape, load="uneven", blockwise=blockwise, fp8=fp8)
        dense[f"{recipe}, grouped"] = Fp8GroupedCase(**vars(routed[recipe]))
    yield "fp8", FP8, dense
    yield "fp8_experts", BACKEND, routed


def kernel_checks(
    device_type: str, precision: Precision
) -> tuple[dict[str, KernelCheck], dict[str, str]]:
    """Return the checks by name, and the kernels that cannot run here, each with the reason."""
    checks = {MATMUL: KernelCheck(matmul_case(device_type), "torch", precision)}
    skipped = {}
    sizes = sizes_for(device_type)
    fp8 = "emulated" if key_obstacle(FP8, "torch", device_type, [precision]) else "torch"
    for operation, key, cases in (
        *_cases(sizes),
        *([] if precision == "fp16" else _fp8_cases(sizes, fp8)),
    ):
        kernels = {f"{operation}/{one}": one for one in KERNELS[key]} if key else {operation: ""}
        for name, kernel in kernels.items():
            if reason := key_obstacle(key or "", kernel, device_type, [precision]):
                skipped[name] = reason
        for label, case in cases.items():
            for name, kernel in kernels.items():
                if name not in skipped:
                    checks[f"{name}/{label}".rstrip("/")] = KernelCheck(case, kernel, precision)
    return checks, skipped


def ring_checks(device_type: str, precision: Precision, ranks: int) -> dict[str, RingCheck]:
    """Return the ring attention checks by name, at a length that the ring's chunks divide."""
    sizes, chunks = sizes_for(device_type), 2 * ring_size(ranks)
    cases = _attention_cases(sizes, math.ceil(sizes.length / chunks) * chunks)
    return {f"ring/{label}": RingCheck(case, precision) for label, case in cases.items()}
