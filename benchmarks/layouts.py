"""Runs `verify` on random layouts of up to 8 ranks, with random plans, schedules and models.

python -m benchmarks.layouts [--count 1000] [--seed 0] [--record FILE] [--start N] [OVERRIDE ...]

One layout in ten has a vision encoder.
"""

import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from benchmarks.drawn import verify_drawn
from benchmarks.runs import ROOT
from meshmoe.models.config import divisors
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.stages import ScheduleName, Stages
from meshmoe.trainer.run.commands import train

MAX_RANKS = 8
# Sizes that 2, 3, 4, 6 and 8 divide, so that a drawn layout is valid without being tried.
MODEL = (
    "device=cpu model.hidden_size=24 model.num_attention_heads=24 model.head_dim=4 "
    "model.moe.num_experts=24 model.moe.ffn_hidden_size=24 train.seq_length=48 "
    "model.moe.balance_loss_weight=1 model.moe.z_loss_weight=0.1 model.init_std=0.05 "
    "schedule.warmup_steps=1"
)
RECOMPUTE = [
    *(f"recompute_plan={name}" for name in ("none", "none", "full", "selective", "offload")),
    "recompute_plan=full recompute_plan.use_reentrant=true",
]
# Each is drawn one time in four.
EXTRAS = [
    "model.tie_embeddings=true",
    "model.vocab_size=301",
    "model.moe.first_dense_layers=1",
    "model.moe.num_shared_experts=1 model.moe.shared_expert_gate=true",
    "router=sigmoid_bias model.moe.router.jitter=0.1",
    "optimizer=muon",
    "optimizer.master_dtype=bf16",
    "optimizer.cpu_offload=0.5",
    "parallel.keep_weights_gathered=false",
    "fsdp_plan.ignored_modules=[*.router]",
    "model.mtp.num_layers=2 model.mtp.loss_weight=0.5",
]
# The settings that set each family apart. One of them is drawn, or one time in four none.
FAMILIES = {
    "qwen3_5": "model.token_mixers=[delta_net,attention] model.norm=zero_centered_rms "
    "model.attention_gate=true model.rope.fraction=0.5 model.delta_net.num_key_heads=24 "
    "model.delta_net.num_value_heads=48 model.delta_net.key_dim=4 model.delta_net.value_dim=2",
    "gpt_oss": "model.attention_sinks=true model.attention_bias=all model.sliding_window=7 "
    "model.sliding_layers=[0] model.moe.activation=clamped_swiglu model.moe.expert_bias=true "
    "model.moe.router.logit_bias=true",
    "gemma4": "model.sliding_window=7 model.sliding_layers=[0] model.full_attention.head_dim=8 "
    "model.full_attention.keys_as_values=true model.full_attention.rope_fraction=0.5 "
    "model.value_norm=true model.post_norms=true model.layer_scale=true model.logit_softcap=1 "
    "model.moe.parallel_dense=true model.moe.router.expert_scale=true model.ffn_hidden_size=24 "
    "model.moe.activation=gelu_tanh",
    "nemotron_h": "model.token_mixers=[mamba,none] model.single_sublayer=true "
    "model.rope.fraction=0 model.mamba.num_heads=48 model.mamba.num_groups=24 "
    "model.mamba.head_dim=2 model.mamba.state_size=4 model.moe.gated=false "
    "model.moe.activation=relu2 model.moe.latent_size=12",
    "granite": "model.embedding_scale=3 model.residual_scale=0.5 model.attention_scale=0.3 "
    "model.logit_divisor=2 model.qk_norm=all_heads model.rope.fraction=0.5",
    "phimoe": "model.norm=layer model.head_bias=true model.moe.router.sparsemixer=0.3",
}
# The narrow heads above are ill-conditioned: over 8 layers, one fp32 ulp moves a gradient by 3e-4.
WIDER_DELTA_NET = "model.delta_net.key_dim=16 model.delta_net.value_dim=16"
_LORA = "lora=all lora.rank=3 optimizer.lr=0.01"
_PAIRS = ROOT / "tests/trainer/data/prepare/format_3"
_DPO = f"objective=dpo data=tokens data.path={_PAIRS} train.seq_length=96 data.eval_fraction=0"
_MLA = (
    "model.latent.kv_rank=8 model.latent.q_rank=8 model.latent.rope_dim=2 model.latent.value_dim=6 "
    "model.qk_norm=none"
)
_RECURRENT = "qwen3_5", "nemotron_h"
_TEACHER_LAYERS = 4
_FEATURES = {
    "overlap": "ep_plan.overlap_microbatches",
    "replicas": "ep_plan.redundant_experts",
    "MLA": "model.latent.kv_rank",
    "MTP": "model.mtp.num_layers",
    "LoRA": "lora",
    "FP8": "model.fc_type",
    "images": "model.vision.num_layers",
}


def factors(rng: random.Random, total: int, *names: str) -> dict[str, int]:
    """Split `total` into named factors, by giving each prime factor to a random name."""
    sizes = dict.fromkeys(names, 1)
    while total > 1:
        prime = divisors(total)[1]
        sizes[rng.choice(names)] *= prime
        total //= prime
    return sizes


def _pipeline(rng: random.Random, ranks: int) -> tuple[Stages, int, str]:
    """Return a random pipeline, its number of micro-batches, and its overrides."""
    if ranks == 1:
        return Stages("1f1b", 1, (2,)), rng.choice([1, 2, 3]), ""
    schedule = rng.choice(get_args(ScheduleName))
    each = {"interleaved_1f1b": [2, 3], "zero_bubble": [1, 2], "zbv": [2], "dualpipev": [2]}
    virtual = rng.choice(each.get(schedule, [1]))
    counts = [1] * (ranks * virtual)
    setting = rng.choice([f"virtual_pipeline_size={virtual}", "layers_per_virtual_stage=1", ""])
    if not setting:
        counts[0], counts[-1] = rng.choice([(0, 2), (2, 0), (0, 0) if len(counts) > 3 else (2, 1)])
        setting = f"layers_per_stage={counts}".replace(" ", "")
    plan = Stages(schedule, ranks, tuple(counts))
    micro_batches = rng.choice([n for n in range(2 * ranks + 2) if plan.takes(n)])
    return plan, micro_batches, f"parallel.pipeline_schedule={schedule} parallel.{setting}"


def _dispatch(rng: random.Random, sizes: dict[str, int], *, can_overlap: bool) -> str:
    """Return the overrides of a random `ep_plan`."""
    expert, settings = sizes["expert"], []
    if (nodes := divisors(expert)[1:-1]) and rng.random() < 0.6:
        per_node = rng.choice(nodes) * sizes["expert_tensor"]
        settings.append(f"ep_plan=hierarchical ep_plan.ranks_per_node={per_node}")
    else:
        settings.append(f"ep_plan={rng.choice(['alltoall', 'allgather', 'mc2'])}")
    if expert > 1 and can_overlap and rng.random() < 0.6:
        settings.append("ep_plan.overlap_microbatches=true")
    if expert > 1 and rng.random() < 0.5:
        settings.append(f"ep_plan.redundant_experts={rng.choice([1, 2])}")
    return " ".join(settings)


def random_layout(rng: random.Random, teacher: Path | None = None) -> list[str]:
    """Return the overrides of one valid layout. Some distil from the `teacher`, if there is one."""
    world = rng.choice([2, 2, 2, 3, 4, 4, 4, 4, 4, 6, MAX_RANKS, MAX_RANKS])
    sizes = factors(rng, world, "pipeline", "data", "ring", "ulysses", "tensor")
    stage = world // sizes["pipeline"]
    sizes |= factors(rng, stage // sizes["tensor"], "replicate", "fsdp")
    sizes |= factors(rng, stage, "replicate", "expert_fsdp", "expert", "expert_tensor")
    if rng.random() < 0.2:  # or few layouts would have an expert axis that spans nodes
        sizes |= {"expert_fsdp": 1, "expert": stage, "expert_tensor": 1}
    stages, micro_batches, staging = _pipeline(rng, sizes["pipeline"])
    micro, tensor = rng.choice([1, 2]), sizes["tensor"]
    groups = [n for n in divisors(24) if math.gcd(n, tensor) in (n, tensor)]
    extras = [extra for extra in EXTRAS if rng.random() < 0.25]
    if rng.random() < 0.25 and "model.tie_embeddings=true" not in extras:
        extras.append("fsdp_plan=sublayers")
    if tensor > 1 and rng.random() < 0.4:
        extras.append("parallel.sequence_parallel=false")
    families = [name for name in FAMILIES if sizes["ring"] == 1 or name not in _RECURRENT]
    if rng.random() < 0.75:
        family = rng.choice(families)
        if family == "phimoe":  # it has a router of its own
            extras = [extra for extra in extras if "router=" not in extra]
        if family == "nemotron_h":  # and this has no layer with both sublayers
            extras = [extra for extra in extras if "sublayers" not in extra]
        extras.append(FAMILIES[family])
        if family == "qwen3_5":
            extras.append(WIDER_DELTA_NET)
    elif rng.random() < 0.5:
        extras.append(_MLA)
    if "optimizer=muon" not in extras and rng.random() < 0.3:
        extras.append(f"{_LORA} lora.base_dtype={rng.choice(['auto', 'nf4'])}")
    elif rng.random() < 0.2:
        extras.append(f"model.fc_type=fp8 model.fp8.recipe={rng.choice(['rowwise', 'blockwise'])}")
    if rng.random() < 0.3:  # with tensor parallelism, these sizes would cut int8's blocks
        extras.append(f"optimizer.state_dtype={'int8' if tensor == 1 else 'bf16'}")
    if not any("mtp" in extra for extra in extras) and rng.random() < 0.2:
        extras.append(_DPO)
    elif teacher and len(stages.layer_counts) <= _TEACHER_LAYERS and rng.random() < 0.15:
        extras = [extra for extra in extras if "vocab_size" not in extra]
        extras.append(f"objective=distill objective.teacher={teacher} model.vocab_size=301")
    layers, kv_heads = sum(stages.layer_counts), "null" if _MLA in extras else rng.choice(groups)
    settings = [
        *(f"{KEYS[axis]}={size}" for axis, size in sizes.items() if axis in KEYS),
        f"{MODEL} model.num_layers={layers} model.num_query_groups={kv_heads}",
        f"train.micro_batch_size={micro}",
        f"train.global_batch_size={micro * micro_batches * sizes['data']}",
        _dispatch(rng, sizes, can_overlap=stages.can_overlap and micro_batches > 1),
        rng.choice(RECOMPUTE),
        staging,
        *extras,
    ]
    return " ".join(settings).split()


def random_layouts(seed: int, teacher: Path | None = None) -> Iterator[list[str]]:
    """Yield distinct layouts without end."""
    rng, seen = random.Random(seed), set()
    while True:
        overrides = random_layout(rng, teacher)
        if tuple(overrides) not in seen:
            seen.add(tuple(overrides))
            yield overrides


def write_teacher(folder: Path) -> Path:
    """Train a model of another family and width for one step, and return its run's folder."""
    shape = "model.hidden_size=48 model.moe.num_experts=12 model.init_std=0.2 model.vocab_size=301"
    settings = f"{MODEL} {FAMILIES['gpt_oss']} {shape} model.num_layers={_TEACHER_LAYERS}"
    settings += " model.num_query_groups=1"  # which every tensor size can replicate
    settings += " train.steps=1 train.global_batch_size=2 eval.every=0"
    run = folder / "teacher"
    values = dict(one.split("=") for one in settings.split()) | {"run_dir": run}
    train(App("train", [f"{key}={value}" for key, value in values.items()]).config())
    return run


def _cases(layout: list[str]) -> list[str]:
    """Name what a layout covers."""
    values = dict(override.split("=") for override in layout)
    cases = [axis for axis, key in KEYS.items() if values[key] != "1"]
    cases += [name for name, keys in FAMILIES.items() if {*keys.split()} <= {*layout}]
    cases += [values[key] for key in ("objective", "parallel.pipeline_schedule") if key in values]
    cases += [name for name, key in _FEATURES.items() if key in values]
    return [*cases, values["ep_plan"]] if "expert" in cases else cases


def main() -> int:
    from benchmarks.vision_layouts import random_pairs, write_corpora  # which draws on this module

    def draw(seed: int, folder: Path) -> Iterator[list[str]]:
        write_corpora(folder)
        with_images = random_pairs(seed + 1, folder)
        for number, layout in enumerate(random_layouts(seed, write_teacher(folder)), 1):
            yield layout if number % 10 else next(with_images)

    return verify_drawn(__doc__, 1000, draw, _cases)


if __name__ == "__main__":
    sys.exit(main())
