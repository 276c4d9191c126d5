"""Fully sharded data parallelism with FSDP2, and the weights that stay outside it."""
