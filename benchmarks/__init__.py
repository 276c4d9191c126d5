"""Measurements that are too slow for the tests. Run them from the checkout with `python -m`.

Start with `throughput`, which is `make bench`. `gpu_check` is `make gpu-check`, and `h100_model`
models a step on H100s. Every other script says in its docstring what it measures.
"""
