# Selective activation checkpointing: save matmul and collective outputs; recompute norms, RoPE and activation functions.
kind: selective
apply_modules: ["layers.{*}"]
