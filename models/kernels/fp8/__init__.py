"""FP8 matmuls (Micikevicius et al., 2022), with row scales or DeepSeek-V3's blocks (2024).

The forward GEMM and the dgrad take e4m3 operands. The wgrad stays in the compute precision: it
reduces over tokens, so its scales would span tokens, and depend on how a batch is split.

Start with `matmul.py`. `cast.py` has the format and its exact emulation, and `precast.py` lets the
kernel that produces an activation cast it too. The GPU's kernels are `triton/fp8_*.py`.
"""
