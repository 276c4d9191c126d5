"""Context parallelism: Ulysses and ring attention. Start at `attention.py`."""
