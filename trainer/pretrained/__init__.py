"""Loads trained weights into a new run, and exports a checkpoint as a Hugging Face model.

Weights come in through a `WeightSource` (source.py), from which each rank reads only its shards.
`initial.py` picks the source for a run, a Hugging Face model (huggingface.py) or one of our
checkpoints, and may wrap it to add tokens (added_tokens.py) or experts (upcycle.py). `export.py`
goes the other way. What differs between model families is in `meshmoe.models.families`.
"""
