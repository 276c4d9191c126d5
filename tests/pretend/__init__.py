"""Pretended GPUs: the CUDA path, with real values computed on the CPU. See docs/gpu.md."""
