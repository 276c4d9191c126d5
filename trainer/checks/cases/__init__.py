"""One `Case` per operation: its inputs, the model's call of the kernel, and a plain reference."""
