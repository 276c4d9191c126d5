"""Checkpoints. `meshmoe.shards` is public; the other modules are internal."""
