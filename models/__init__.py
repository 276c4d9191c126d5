"""The decoder and its MoE layer, with no knowledge of ranks. Internal: names may change.

Shapes everywhere use B sequences, S positions, T tokens (B x S, or the rows that a rank holds),
H hidden size, D head size, E experts, K experts a token, W expert width and V vocabulary.
"""
