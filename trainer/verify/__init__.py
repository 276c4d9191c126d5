"""Checks that a parallel layout learns what one process learns. This is `meshmoe verify`.

Start with `compare.py`, which steps the layout beside the single process of `reference.py` in fp32.
`low_precision.py` repeats that in bf16 or fp16, and `report.py` has the bounds and the verdict.
"""
