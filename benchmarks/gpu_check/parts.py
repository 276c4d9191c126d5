"""Lists the parts of the check, in order, each with its weight in the time budget."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from benchmarks.gpu_check.packages import TESTS, TRAINER, Survey
from benchmarks.gpu_check.runner import Part, Stage
from benchmarks.runs import ROOT

NAMES = "doctor", "tests", "training", "layer", "benchmark", "profile"

_SMALL_MODEL = (
    *("model.hidden_size=64", "model.num_layers=1", "model.vocab_size=256"),
    *("model.num_attention_heads=2", "model.num_query_groups=1", "model.head_dim=32"),
    *("model.moe.num_experts=4", "model.moe.top_k=2", "model.moe.ffn_hidden_size=32"),
    *("train.global_batch_size=2", "train.seq_length=32"),
)
_MAX_TEST_WORKERS = 8
_TEST_SECONDS = 120  # for one test, so that a hang leaves time for the others
# The Triton tests get their mark from a fixture.
_HAS_A_GPU_TEST = re.compile(r"pytest\.mark\.gpu|from tests\.triton\.helpers import")
_TAKES_THE_GPU = "test_nccl.py"  # its ranks spin while they wait, and would starve the other parts
_SEPARATE_LANES = "pretend", "megablocks"  # folders of tests/ that need a make target


def gpu_test_files() -> list[str]:
    """Return the files with GPU tests. The others import packages that need not be here."""
    return [
        str(path.relative_to(ROOT))
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if path.relative_to(ROOT / "tests").parts[0] not in _SEPARATE_LANES
        and path.name != _TAKES_THE_GPU
        and _HAS_A_GPU_TEST.search(path.read_text(encoding="utf-8"))
    ]


def stages(machine: Survey, out: Path, wanted: Collection[str], *, small: bool) -> list[Stage]:
    """Return the stages that run the `wanted` parts.

    The checks run together, as they mostly wait for compilers. A timed part has the GPU to itself.
    """

    def python_part(name: str, module: str, *arguments: str, needs: tuple[str, ...] = ()) -> Part:
        return Part(name, ("-m", module, *arguments), (*TRAINER, *needs))

    model = _SMALL_MODEL if small else ()
    workers = min(_MAX_TEST_WORKERS, (os.cpu_count() or 1) // 2)
    pytest = (
        *("-m", "gpu", "-v", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"),
        f"--numprocesses={workers}",
        *(f"--timeout={_TEST_SECONDS}", "--continue-on-collection-errors", *gpu_test_files()),
    )
    checks = [
        python_part("doctor", "meshmoe", "doctor", "--json", str(out / "doctor.json")),
        python_part("tests", "pytest", *pytest, needs=TESTS),
        python_part("training", "benchmarks.gpu_check.training", *model),
    ]
    # A process for each backend, so that one that crashes or hangs leaves the others' figures.
    backends = machine.backends if machine.gpu and machine.backends else ["fused"]
    layers = []
    for backend in backends:
        arguments = [backend, "--small"] if small else [backend]
        needs = ("triton",) if backend.startswith("triton") else ()
        module = "benchmarks.gpu_check.layer"
        layers.append(python_part(f"layer-{backend}", module, *arguments, needs=needs))
    steps = ["train.steps=3"] if small else []
    pair = "--rows=bench", "--rounds=1", "--pair", f"--json={out / 'benchmark.json'}"
    benchmark = python_part(
        "benchmark", "benchmarks.throughput", *pair, *model, *steps, needs=("transformers",)
    )
    profile = python_part(
        "profile", "benchmarks.gpu_check.profile", str(out / "trace.json"), *model
    )
    all_stages = [
        Stage(checks, 200),
        *(Stage([layer], 35) for layer in layers),
        Stage([benchmark], 120),
        Stage([profile], 35),
    ]
    chosen = (
        Stage([part for part in stage.parts if part.name.partition("-")[0] in wanted], stage.weight)
        for stage in all_stages
    )
    return [stage for stage in chosen if stage.parts]
