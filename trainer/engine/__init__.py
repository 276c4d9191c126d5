"""Trains one rank: `build.py` makes its objects, `loop.py` runs the steps, `step.py` is one step.

`objective.py` says what a step minimises. `evaluate.py` and `generate.py` run between steps.
"""
