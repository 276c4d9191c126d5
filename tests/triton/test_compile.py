"""Compile what the forward and the backward launch, for A100, H100 and B200. It needs no GPU."""

import json
import os
import re
import sys

import pytest

pytest.importorskip("triton")

from benchmarks.runs import ROOT
from meshmoe.models.kernels.activations import ACTIVATIONS
from tests.helpers import shell

# Every GPU gets Qwen3-30B-A3B's shapes, and they divide up the other branches. COMPILE_ALL=1 gives
# each GPU every case, and takes minutes.
USUAL = [
    *("experts,bfloat16,2,silu,2048,768", "permute,bfloat16,2048,16,8", "norm,bfloat16,2048"),
    *("rope,bfloat16,32,4,128", "router,128,8,softmax,1", "loss,bfloat16,151936"),
]
OTHERS = {
    80: ["experts,float32,2,gelu_tanh,2048,768", "norm,float32,8192", "loss,float16,50257"],
    90: ["experts_no_tma,float16,1,gelu,2880,1440", "router,256,8,sigmoid,8", "norm,bfloat16,7168"],
    100: [
        "experts,float16,1,relu2,2688,1856",
        "rope,float32,16,16,64",
        "permute,float32,7168,4,64",
    ],
}
OTHERS[90].append("experts,bfloat16,2,clamped_swiglu,2880,2880")
OTHERS[80].append("update,sgd,bf16,float32")
OTHERS[90] += "fp8,rowwise,2048,768", "fp8,blockwise,2048,768", "update,adamw,int8,bfloat16"
OTHERS[100] += "fp8,blockwise,2048,768", "update,nesterov,int8,float32"
CASES = {capability: USUAL + others for capability, others in OTHERS.items()}
if os.environ.get("COMPILE_ALL") == "1":
    every = [
        f"experts,{dtype},{parts},{activation},2048,1024"
        for dtype in ("bfloat16", "float16", "float32")
        for parts in (1, 2)
        for activation in ACTIVATIONS
    ]
    every += (case for others in OTHERS.values() for case in others)
    CASES = dict.fromkeys(CASES, USUAL + every)
    CASES[80] = [case for case in CASES[80] if not case.startswith("fp8")]

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
GEMMS = {"_glu_kernel", "_glu_backward_kernel", "_matmul_kernel", "_wgrad_kernel"}
FP8_GEMM = "_fp8_matmul_kernel"
NEED_FP8 = {FP8_GEMM, "_cast_kernel", "_dequantize_kernel", "_glu_cast_kernel"}
TMA = "cp.async.bulk.tensor"

pytestmark = pytest.mark.timeout(1200)


def compile_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton.compile_launches", str(capability)]
    done = shell(*command, *CASES[capability], cwd=ROOT, env=environment, timeout=1100)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def kernels_in_the_source():
    files = *(ROOT / "models/kernels/triton").glob("*.py"), ROOT / "trainer/optim/kernels/triton.py"
    return {name for file in files for name in re.findall(r"def (\w+_kernel)\(", file.read_text())}


@pytest.mark.parametrize("capability", CASES, ids="sm{}".format)
def test_every_kernel_compiles_for_its_hardware_with_no_spill_and_no_atomics(capability):
    kernels = compile_for(capability)
    assert {kernel["name"] for kernel in kernels} == kernels_in_the_source() - (
        NEED_FP8 if capability == 80 else set()
    )
    for kernel in kernels:
        used, is_gemm = set(kernel["instructions"]), kernel["name"] in GEMMS
        assert kernel["spilled"] == 0 and not used & {"atom", "red"}, kernel

        if kernel["name"] == FP8_GEMM:
            assert {TENSOR_CORES[capability], "cp.async.cg"} <= used, kernel
            assert kernel["shared"] <= 227 * 1024 and kernel["tensor_memory"] <= 512, kernel
            continue

        # fp32 must not round to TF32.
        low_precision = is_gemm and ",float32" not in kernel["case"]
        tensor_cores = {TENSOR_CORES[capability]} if low_precision else set()
        assert used & {*TENSOR_CORES.values()} == tensor_cores, kernel

        has_tma = is_gemm and capability >= 90 and "no_tma" not in kernel["case"]
        assert (TMA in used) == has_tma, kernel
        if is_gemm and not (has_tma and kernel["name"] == "_matmul_kernel"):
            assert "cp.async.cg" in used, kernel  # gathers load ahead, 16 bytes at a time

        kilobytes = 227 if has_tma else 99
        assert kernel["shared"] <= kilobytes * 1024 and kernel["tensor_memory"] <= 512, kernel
