"""Autograd functions and fused operations, with no parameters of their own.

The files here run on any device. `cpu/` holds what only pays on a CPU, and `triton/` the Triton
kernels. Each fast path has a reference implementation that the tests and `meshmoe doctor` hold
it to.
"""
