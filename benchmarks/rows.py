"""Defines the throughput benchmark: which runs are compared, and the ratios to reach.

A row is one comparison, such as a model shape or a layout. Its sides are the implementations that
run it: this trainer in one or more settings, and peers such as transformers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal

import torch

from meshmoe.models.config import RouterConfig
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.run.preflight import prepare_job

NAMES = ("bench", "ep2", "wide", "fp32", "many", "accumulate", "hybrid", "gpt-oss", "layer")
# What turns a model into one of these families, whatever its sizes.
QWEN3_5 = (
    "model.token_mixers=[delta_net,delta_net,delta_net,attention]",
    *("model.norm=zero_centered_rms", "model.attention_gate=true", "model.rope.fraction=0.25"),
    *("model.moe.num_shared_experts=1", "model.moe.shared_expert_gate=true"),
)
GPT_OSS = (
    *("model.qk_norm=none", "model.attention_bias=all", "model.attention_sinks=true"),
    *("model.sliding_window=128", "model.norm_eps=1e-5", "model.moe.activation=clamped_swiglu"),
    *("model.moe.expert_bias=true", "model.moe.router.logit_bias=true"),
)

_RECIPE = [
    "model=bench",
    "parallel.world_size=1",
    "train.global_batch_size=8",
    "train.seq_length=256",
    "train.log_every=1",
    "optimizer.lr=3e-4",
    "eval.every=0",
]
# With 4 times the experts this is 1.3B parameters, for which the peer should need about 32 GB.
_ON_A_GPU = [
    "model.hidden_size=1024",
    "model.num_layers=6",
    "model.head_dim=128",
    "model.vocab_size=32768",
    "model.moe.ffn_hidden_size=512",
    "train.seq_length=2048",
    "train.log_every=5",  # both sides wait for the device only when they log
]
# The layer for which SonicMoE, ScatterMoE and MegaBlocks have published speeds on an H100.
_LAYER_ON_A_GPU = [
    "model.hidden_size=1536",
    "model.moe.num_experts=128",
    "model.moe.ffn_hidden_size=256",
    "model.moe.top_k=8",
    "train.global_batch_size=6",
    "train.seq_length=4096",
]
_GPU_STEPS = 30
_CPU_STEPS = {"bench": 9, "fp32": 9, "accumulate": 3}  # the other rows run 6
_ACCUMULATED = 10


@dataclass(frozen=True)
class Side:
    """One implementation's run in a row."""

    name: str
    overrides: tuple[str, ...]
    peer: str | None = None  # one of benchmarks.peer.KINDS. None: this trainer
    baseline: bool = False  # the other sides' ratios are taken over it
    obstacle: str | None = None  # why it cannot run here
    our_allocator: bool = False  # the peer runs with the trainer's malloc settings


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of a row's first side to its first baseline.

    `must` is required and `aim` is the goal. Only speed is better when higher.
    """

    ratio: Literal["speed", "memory", "time"]
    must: float
    aim: float | None = None


@dataclass(frozen=True)
class Row:
    """One comparison: the sides to run, and the targets for their ratio."""

    name: str
    title: str
    sides: tuple[Side, ...] = ()
    targets: tuple[Target, ...] = ()
    same_as: str | None = None  # the row whose runs these would repeat

    def pair(self) -> "Row":
        """Return the row with only its first side and its first baseline, and no targets."""
        baselines = [side for side in self.sides if side.baseline]
        return replace(self, sides=(self.sides[0], *baselines[:1]), targets=())


def make_job(overrides: Sequence[str]) -> Job:
    """Compose and validate a training job from Hydra overrides."""
    return prepare_job(App("train", list(overrides)).config())


def missing(*packages: str) -> str | None:
    """Say which of the packages are not installed, or return None if all are."""
    absent = [package for package in packages if find_spec(package) is None]
    return f"needs {listed(absent)}, not installed here" if absent else None


def megablocks_obstacle(precision: str) -> str | None:
    """Say why MegaBlocks cannot run here, or return None if it can."""
    if precision != "bf16":
        return "its grouped GEMMs are bf16 only"
    return missing("triton", "stk", "megablocks", "grouped_gemm")


def _require_peer_can_follow(config: RunConfig) -> None:
    """Refuse settings that the peer lacks, which would make the comparison unfair."""
    moe = config.model.moe
    unmatched = {
        "no experts": not moe.num_experts,
        "shared experts": moe.num_shared_experts,
        "experts other than SwiGLU": not moe.gated or moe.activation != "silu",
        "a capacity": moe.capacity_factor is not None,
        "this router": moe.router != RouterConfig(renormalize=moe.router.renormalize),
        "an optimizer other than AdamW": config.optimizer.kind != "adamw",
        "fp16": config.precision == "fp16",
        "another world size (the ep2 row has 2 ranks)": config.parallel.world_size != 1,
    }
    if found := [what for what, differs in unmatched.items() if differs]:
        raise UserError(f"The peer cannot be compared with a run that has {listed(found)}.")


class Plan:
    """Derives every row from one base run, which the user's overrides can change."""

    def __init__(self, overrides: Sequence[str]) -> None:
        self._user = list(overrides)
        job = make_job([*_RECIPE, *overrides])
        _require_peer_can_follow(job.config)
        if job.steps < 2:
            raise UserError("The first step is warm-up, so train.steps must be at least 2.")
        self.device_type, self.precision = job.device_type, job.precision
        self._gpu = job.device_type != "cpu"
        self._config = App("train", self._base()).config() if self._gpu else job.config

    def row(self, name: str) -> Row:
        """Return the row with this name, one of `NAMES`. On a GPU it has no targets."""
        steps = _GPU_STEPS if self._gpu else _CPU_STEPS.get(name, 6)
        base, config = self._base(f"train.steps={steps}"), self._config
        experts, width = config.model.moe.num_experts, config.model.expert_width
        match name:
            case "bench":
                targets = self._speed(1.8, 2.2), Target("memory", 0.85, 0.7)
                sides = self._one_process(base, self.precision)
                row = Row(name, "one process", sides, targets)
            case "ep2":
                targets = Target("speed", 1.6, 2.0), Target("memory", 0.85, 0.7)
                sides = self._two_ranks([*base, "parallel=ep2_fsdp", "parallel.world_size=2"])
                row = Row(name, "parallel=ep2_fsdp on 2 ranks", sides, targets)
            case "wide":
                shape = ["num_experts=8", f"ffn_hidden_size={4 * width}", "top_k=2"]
                run = [*base, *(f"model.moe.{key}" for key in shape)]
                sides = self._one_process(run, self.precision)
                row = Row(name, "a few wide experts", sides, (self._speed(1.2, 1.6),))
            case "fp32":
                sides = self._one_process([*base, "precision=fp32"], "fp32")
                same = "bench" if self.precision == "fp32" else None
                row = Row(
                    name,
                    "one process, with no mixed precision",
                    sides,
                    (Target("speed", 1.2, 1.5),),
                    same,
                )
            case "many":
                run = [*base, f"model.moe.num_experts={4 * experts}"]
                sides = self._one_process(run, self.precision)
                row = Row(name, "4 times the experts", sides, (self._speed(1.4, 2.0),))
            case "accumulate":
                row = self._accumulation(base, config.train.global_batch_size)
            case "hybrid":
                # As in Qwen3.5-35B-A3B, the keys have the model's width, and the values twice that.
                heads = config.model.num_attention_heads
                sizes = {"num_key_heads": heads, "num_value_heads": 2 * heads}
                sizes |= dict.fromkeys(("key_dim", "value_dim"), config.model.head_size)
                run = [*base, *QWEN3_5, *(f"model.delta_net.{k}={v}" for k, v in sizes.items())]
                row = self._family_row(name, "Qwen3.5: Gated DeltaNet in 3 layers of 4", run)
            case "gpt-oss":
                even = ",".join(map(str, range(0, config.model.num_layers, 2)))
                run = [*base, *GPT_OSS, f"model.sliding_layers=[{even}]"]
                row = self._family_row(name, "gpt-oss: sinks, windows and expert biases", run)
            case _:
                shape = _LAYER_ON_A_GPU if self._gpu else []
                side = Side("meshmoe", tuple(self._base(*shape)))
                row = Row(name, "one MoE layer alone", (side,))
        return replace(row, targets=()) if self._gpu else row

    def _base(self, *defaults: str) -> list[str]:
        return [*_RECIPE, *(_ON_A_GPU if self._gpu else []), *defaults, *self._user]

    def _speed(self, must: float, aim: float) -> Target:
        """Return a speed target. The given ratios apply to bf16, and lower ones to fp32."""
        return Target("speed", must, aim) if self.precision == "bf16" else Target("speed", 1.2, 1.5)

    def _ours(self, run: list[str]) -> list[Side]:
        sides = [Side("meshmoe", tuple(run))]
        if self._gpu:
            extras = {"triton": "ep_plan.backend=triton", "compiled": "train.compile=true"}
            for name, key in extras.items():
                sides.append(Side(f"meshmoe, {name}", (*run, key), obstacle=missing("triton")))
        return sides

    def _one_process(self, run: list[str], precision: str) -> tuple[Side, ...]:
        peers: list[tuple[str, str, str | None]]
        if self._gpu:
            # Autocast alone leaves its experts in fp32, which on a GPU would be unfair to it.
            peers = [
                ("transformers", "cast", None),
                ("transformers, compiled", "compiled", missing("triton")),
                ("MegaBlocks", "megablocks", megablocks_obstacle(precision)),
            ]
        else:
            peers = [("transformers", "autocast", None)]
            if precision == "bf16":
                peers.append(("transformers, experts cast", "cast", None))
        theirs = [Side(name, tuple(run), kind, True, obstacle) for name, kind, obstacle in peers]
        if self._gpu:
            return *self._ours(run), *theirs
        return *self._ours(run), self._like_for_like(theirs[-1]), theirs[0]

    def _like_for_like(self, peer: Side) -> Side:
        """On a CPU, give a peer our malloc settings. Verdicts are against such a peer."""
        if self._gpu:
            return peer
        return replace(peer, name=f"{peer.name}, our allocator", our_allocator=True)

    def _family_row(self, name: str, title: str, run: list[str]) -> Row:
        """Compare with transformers at its best: with our allocator, and with its experts cast."""
        peer = Side("transformers, experts cast", tuple(run), "cast", True)
        return Row(
            name, title, (*self._ours(run), self._like_for_like(peer)), (Target("speed", 1.2, 2.0),)
        )

    def _two_ranks(self, run: list[str]) -> tuple[Side, ...]:
        fsdp = Side("transformers, FSDP2", tuple(run), "fsdp", True)
        own_ep = Side("transformers, its own EP", tuple(run), "ep", True, missing("accelerate"))
        sides = *self._ours(run), self._like_for_like(fsdp), self._like_for_like(own_ep)
        if self._gpu and torch.cuda.device_count() < 2:
            return tuple(replace(side, obstacle="needs a second GPU") for side in sides)
        return sides

    def _accumulation(self, base: list[str], batch: int) -> Row:
        micro = f"train.micro_batch_size={batch}"
        large = (*base, micro, f"train.global_batch_size={_ACCUMULATED * batch}")
        # A few more of the short steps, but not 10 times as many: routing drifts with the updates.
        small = (*self._base(f"train.steps={_GPU_STEPS if self._gpu else 6}"), micro)
        sides = (
            Side(f"meshmoe, {_ACCUMULATED} micro-batches", large),
            Side("meshmoe, 1 micro-batch", small, baseline=True),
        )
        targets = Target("time", _ACCUMULATED), Target("memory", 1.05)
        return Row("accumulate", f"{_ACCUMULATED} times the tokens a step", sides, targets)
