"""Run the real forward and backward on meta tensors, with each launch compiled but not started.

`python -m tests.triton.compile_launches CAPABILITY CASE ...` prints a line of JSON for each
distinct kernel of each case. A case is a function of this file with its arguments, such as
`norm,bfloat16,2048`. TRITON_INTERPRET must not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from meshmoe.models.config import MoEConfig, RouterConfig
from meshmoe.models.kernels.activations import GLU, activate
from meshmoe.models.kernels.fp8.cast import Dimension, Fp8Cast
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.kernels.matmul import linear
from meshmoe.models.kernels.triton import common
from meshmoe.models.kernels.triton import loss as loss_kernels
from meshmoe.models.kernels.triton.experts import triton_experts
from meshmoe.models.kernels.triton.matmul import grouped_wgrad
from meshmoe.models.kernels.triton.norm import add_rms_norm, rms_norm
from meshmoe.models.kernels.triton.permute import SlotMap
from meshmoe.models.kernels.triton.rope import norm_rope
from meshmoe.models.kernels.triton.router import route
from meshmoe.models.kernels.triton.sort import CountingSort
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim.kernels.update import Chunk, Update, load_kernel
from meshmoe.trainer.optim.rounding import GlobalIndex
from meshmoe.trainer.optim.state import zero_state

TOKENS, TOP_K = 4096, 8


def leaf(dtype, *shape):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta", requires_grad=True)


def integers(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def experts(dtype, parts, activation, hidden, width, allow_tma=True):
    routed = leaf(dtype, TOKENS, hidden), integers(TOKENS, TOP_K), leaf("float32", TOKENS, TOP_K)
    matrices = leaf(dtype, 16, parts, width, hidden), leaf(dtype, 16, hidden, width)
    arguments = *routed, None, *matrices, activation
    options = {"allow_tma": allow_tma}
    if activation == "clamped_swiglu":  # gpt-oss's experts also have a bias
        options["b_in"] = leaf(dtype, 16, parts, width)

    def also_into_fp32(out, *operands, **options):
        """As with a running sum over micro-batches."""
        for target in (out, out.float()):
            grouped_wgrad(target, *operands, **options)

    with mock.patch("meshmoe.models.kernels.triton.experts.grouped_wgrad", also_into_fp32):
        backward(triton_experts(*arguments, **options))
    triton_experts(*arguments, needs_output=False, **options)  # recompute
    with torch.no_grad():
        triton_experts(*arguments, **options)


def experts_no_tma(*arguments):
    experts(*arguments, allow_tma=False)


def permute(dtype, hidden, experts_per_rank, ranks):
    row_of_slot = CountingSort(integers(TOKENS, TOP_K), experts_per_rank, ranks).assign()
    backward(SlotMap(row_of_slot, 2 * TOKENS).permute(leaf(dtype, TOKENS, hidden)))


def norm(dtype, hidden):
    x, weight = leaf(dtype, TOKENS, hidden), leaf(dtype, hidden)
    backward(rms_norm(x, weight, 1e-6), *add_rms_norm(x, x, weight, 1e-6))


def rope(dtype, heads, kv_heads, size):
    qkv, angles = leaf(dtype, 2, TOKENS, heads + 2 * kv_heads, size), (1, TOKENS, 1, size)
    cos = leaf("float32", *angles).detach()
    for weight in (leaf(dtype, size), None):
        backward(*norm_rope(qkv, [heads, kv_heads, kv_heads], [weight, weight], 1e-6, cos, cos))


def router(num_experts, top_k, score, groups):
    settings = RouterConfig(score=score, num_groups=groups, top_groups=max(1, groups // 2))
    moe = MoEConfig(num_experts=num_experts, top_k=top_k, router=settings)
    logits, token_mask = (
        leaf("float32", 2, TOKENS, num_experts),
        integers(2, TOKENS, dtype=torch.bool),
    )
    bias = leaf("float32", num_experts).detach() if score == "sigmoid" else None
    for forced in (None, integers(2, TOKENS, top_k)):
        backward(route(logits, token_mask, bias, forced, 1.0, moe, lambda counts: counts).weights)


def loss(dtype, vocabulary):
    logits = leaf(dtype, TOKENS, vocabulary).detach(), integers(TOKENS), 0, vocabulary
    lse, _ = loss_kernels.logsumexp(*logits)
    loss_kernels.grad_logits_(*logits, lse, lse[0] if dtype == "float16" else None, -100)


def fp8(recipe, hidden, width):
    """The experts on both backends, a dense MLP after its norm, and a rank's part of a scale."""
    cast, x = Fp8Cast(recipe == "blockwise", "triton"), leaf("bfloat16", TOKENS, hidden)
    matmul, glu = Fp8Matmul(None, cast), GLU("silu", 2)
    matrices = leaf("bfloat16", 16, 2, width, hidden), leaf("bfloat16", 16, hidden, width)
    routed = x, integers(TOKENS, TOP_K), leaf("float32", TOKENS, TOP_K), None
    backward(triton_experts(*routed, *matrices, "silu", matmul, out_matmul=matmul))
    matmul.forward(x.detach(), matrices[1].detach().mT, integers(16, dtype=torch.int32))
    normed = rms_norm(x, leaf("bfloat16", hidden), 1e-6, cast)
    hidden_states = linear(normed, leaf("bfloat16", 2 * width, hidden), matmul)
    backward(activate(hidden_states, glu, cast))
    shared = Dimension(all_reduce_max=lambda amax: amax)
    cast.dequantize(cast.quantize(x.detach(), shared), torch.bfloat16)


def update(rule, state, master):
    shape, config = (TOKENS, 2048), OptimizerConfig(state_dtype=state)
    names = ["exp_avg", "exp_avg_sq"] if rule == "adamw" else ["momentum"]
    weight = leaf(master, *shape).detach().view(-1)
    states = [zero_state(name, shape, shape, config, weight.device) for name in names]
    step = Update.of(rule, 0.1, 0.1, [leaf("float32").detach()] * 3)
    for run in (2048, 2047):
        keys, index = [2] * (1 + len(names)), GlobalIndex(0, run, 4096)
        load_kernel("triton")(step, Chunk(weight, weight, states, keys, index, 0))


def compile_launches(case):
    kernels, run = {}, triton.JITFunction.run

    def only_compile(self, *args, warmup, **options):
        # Triton itself specialises on the arguments. A meta tensor's address, 0, is aligned.
        kernel = run(self, *args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    name, *arguments = case.split(",")
    with mock.patch.object(triton.JITFunction, "run", only_compile):
        globals()[name](*(int(one) if one.isdecimal() else one for one in arguments))
    return kernels.values()


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    instructions = (
        r"(?<![.\w])(tcgen05\.mma|wgmma\.mma_async|mma\.sync|cp\.async\.cg|cp\.async\.bulk\.tensor"
        r"|atom|red)\."
    )
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": sorted(set(re.findall(instructions, kernel.asm["ptx"]))),
    }


def main(capability, *cases):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    common.INTERPRETED_GPU = common.Gpu(int(capability) // 10, 132)  # what meta tensors are on
    for case in cases:
        for kernel in compile_launches(case):
            print(json.dumps({"case": case} | describe(kernel)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
