"""Run the real forward and backward on meta tensors, with each launch compiled but not started.

`python -m tests.triton.compile_launches CAPABILITY DTYPE,PARTS,ACTIVATION,H,W ...` prints a line
of JSON for each distinct kernel of each case. TRITON_INTERPRET must not be set.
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

from models.kernels.triton.experts import triton_experts


def compile_launches(dtype, parts, activation, hidden, width):
    kernels, run = {}, triton.JITFunction.run

    def only_compile(self, *args, warmup, **options):
        # Triton itself specialises on the arguments. A meta tensor's address, 0, is aligned.
        kernel = run(self, *args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    def leaf(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    ids = torch.empty(4096, 8, dtype=torch.long, device="meta")
    routed = leaf(4096, hidden), ids, leaf(4096, 8, dtype=torch.float32), None
    matrices = leaf(64, parts, width, hidden), leaf(64, hidden, width), activation
    with mock.patch.object(triton.JITFunction, "run", only_compile):
        triton_experts(*routed, *matrices).sum().backward()
        with torch.no_grad():
            triton_experts(*routed, *matrices)
    return kernels.values()


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    instructions = r"\b(wgmma\.mma_async|mma\.sync|cp\.async\.cg|atom|red)\."
    return {
        "name": kernel.name,
        "cubin": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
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
    for case in cases:
        dtype, parts, activation, hidden, width = case.split(",")
        sizes = int(hidden), int(width)
        for kernel in compile_launches(getattr(torch, dtype), int(parts), activation, *sizes):
            print(json.dumps({"case": case} | describe(kernel)))


if __name__ == "__main__":
    main(*sys.argv[1:])
