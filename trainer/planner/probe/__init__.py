"""Probes: everything that the planner learns by building or running something.

- The model: `profiler.py` caches what `meta_model.py` and `block_trace.py` find.
- The machine: `cluster.py` describes it, with speeds from `calibrate.py`.
- An estimate: `validate.py` checks it by tracing (`rehearse.py`) or running (`measure.py`).
"""
