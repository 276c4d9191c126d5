"""Each operation as a `Case`: its inputs, the model's own call, and a reference implementation."""
