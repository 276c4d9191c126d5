"""The kinds of `recompute_plan`: activation checkpointing, selective recompute and offload."""
