"""Checkpoints. `trainer.checkpoint.shards` is public; the other modules are internal."""
