"""Saves and loads sharded checkpoints, which any parallel layout can resume.

A checkpoint is a folder with a safetensors file for each rank, and JSON that says which slice of
which global tensor each file holds. Start with `format.py`. `writing.py` and `reading.py` make the
files atomic and checksummed, `storage.py` moves tensors through `torch.distributed.checkpoint`,
and `saver.py` does that in the background. `history.py` manages a run's series of checkpoints.
"""
