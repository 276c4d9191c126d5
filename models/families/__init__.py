"""Translates between Hugging Face model families and the settings of our one decoder.

Each family is one file that says how its config.json is read and written, what its tensors are
called, and where vLLM departs from transformers. Start with `base.py`, then `mixtral.py`.
`registry.py` lists the families, and docs/adding-a-family.md shows how to add one.

Nothing here imports torch, so an unsupported model is refused at once.
"""
