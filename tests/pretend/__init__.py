"""Pretended GPUs: runs meshmoe's CUDA path on a CPU build of torch. See docs/gpu.md.

Start with `machine`, which sets up the environment, and site/sitecustomize.py, which patches torch
in every process. `tensors` holds the tensor subclass that claims to be on a GPU. Its operators are
checked by `rules` and `syncs`, and those that only CUDA has are emulated in `kernels` and
`attention`. `runtime`, `nccl`, `sdpa` and `launches` replace torch.cuda, NCCL, SDPA's choice of
backend and Triton's launcher.
"""
