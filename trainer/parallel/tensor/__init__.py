"""Tensor and sequence parallelism: `plan.py` chooses what to shard, `apply.py` connects it."""
