"""Compile what the forward and the backward launch, for A100 and H100. It needs no GPU."""

import json
import os
import sys

import pytest

pytest.importorskip("triton")

from benchmarks.runs import ROOT
from tests.helpers import shell

# dtype, parts, activation, H, W. Both GPUs get the usual case, and they share out the other
# branches. COMPILE_ALL=1 takes every combination, and minutes.
USUAL = "bfloat16,2,silu,2048,1024"
CASES = {80: [USUAL, "float32,2,relu,2048,1024"], 90: [USUAL, "float16,1,gelu,2880,1440"]}
if os.environ.get("COMPILE_ALL") == "1":
    every = [
        f"{dtype},{parts},{activation},2048,1024"
        for dtype in ("bfloat16", "float16", "float32")
        for parts in (1, 2)
        for activation in ("silu", "gelu", "relu")
    ]
    CASES = dict.fromkeys(CASES, every)

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async"}
PRODUCTS = {"_glu_kernel", "_glu_backward_kernel", "_product_kernel", "_outer_kernel"}

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", params=CASES, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton.compile_launches", str(capability)]
    done = shell(*command, *CASES[capability], cwd=ROOT, env=environment, timeout=1100)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_kernel_gives_a_cubin(kernels, capability):
    for case in CASES[capability]:
        built = {kernel["name"] for kernel in kernels if kernel["case"] == case and kernel["cubin"]}
        assert built == PRODUCTS | {"_index_kernel", "_sum_kernel"}, case


def test_16_bit_products_use_tensor_cores_and_fp32_does_not_round_to_tf32(kernels, capability):
    for kernel in kernels:
        wanted = kernel["name"] in PRODUCTS and not kernel["case"].startswith("float32")
        used = set(kernel["instructions"]) & set(TENSOR_CORES.values())
        assert used == ({TENSOR_CORES[capability]} if wanted else set()), kernel


def test_products_load_ahead_16_bytes_at_a_time(kernels):
    for kernel in kernels:
        assert kernel["name"] not in PRODUCTS or "cp.async.cg" in kernel["instructions"], kernel


def test_no_kernel_uses_atomics(kernels):
    for kernel in kernels:
        assert not {"atom", "red"} & set(kernel["instructions"]), kernel


def test_kernels_fit_99_kb_of_shared_memory_and_spill_no_register(kernels):
    for kernel in kernels:
        assert kernel["shared"] <= 99 * 1024 and kernel["spilled"] == 0, kernel
