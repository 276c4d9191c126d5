"""Triton kernels. Triton is optional, so only this package imports it in the model.

Start with `experts`, the autograd function of the expert backend. It uses `sort` to order the
(token, expert) pairs by expert, `glu` and `matmul` for the grouped GEMMs, which `tiles` schedules,
and `permute` to sum each token's rows. `router`, `norm`, `rope` and `loss` each stand alone.
The `fp8_*` files have the casts and the GEMMs of `meshmoe.models.kernels.fp8`.

Shapes: T tokens, K top-k, E experts, H hidden, W expert width, and R rows. A slot is one of the T x
K routing choices, and a row is its position after sorting.

No kernel uses atomics or autotuning, so results are bitwise reproducible.
"""
