"""Peak tensor memory, followed through a step as the trainer and FSDP allocate it.

Read `buffers.py` (FSDP's and the loss's buffers), `layer.py`, `stage.py` and `peak.py` in turn.
"""
