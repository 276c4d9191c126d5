"""Tensor memory, followed through a step as the trainer and FSDP allocate it."""
