"""The decoder and its layers, with no knowledge of ranks. Start reading at `decoder.py`.

A module computes on plain local tensors. What a parallel layout must know of it, it states in its
`ParallelStyle` (`layers/module.py`) and its parameters' axes (`layers/parameters.py`). What it
needs from the layout, it takes from a `Runtime` (`runtime.py`).

Shapes use B sequences, S positions, T tokens (B x S, or the rows that a rank holds), H hidden size,
D head size, E experts, K experts per token, W expert width and V vocabulary size.
"""
