"""Triton kernels. Triton is optional, so only the modules in here import it.

No kernel uses atomics or tunes itself, so a result has the same bits on every run.
"""
