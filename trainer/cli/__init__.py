"""The commands. Hydra and argument parsing end here, and torch loads only once it is needed."""
