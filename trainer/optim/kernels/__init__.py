"""The update of weights and state that are stored in fewer than 32 bits.

A kernel decodes them, applies a rule in fp32, and rounds the results stochastically, so no fp32
copy of the state ever exists. `update.py` has the arguments. `chunked.py` is the reference
implementation in torch, and `c.py` and `triton.py` fuse it into one pass, on a CPU and on a GPU.
"""
