"""wandb and TensorBoard. Each runs in a process of its own, so it cannot end or stall the run."""
