# Also one Weights & Biases run.
kind: wandb
