"""Turns the model into one rank's shard of it. Start at `apply.py`, which applies the plans.

Each axis has a folder: `fsdp/`, `tensor/`, `context/`, `pipeline/` and `expert/`, and `recompute/`
has activation checkpointing. None of this code asks a layer for its class or its name. It reads
the module's `ParallelStyle` and its parameters' axes, and hands it a `Runtime`.
"""
