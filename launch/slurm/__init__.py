"""SLURM, from inside a task and from the login node."""
