"""Turns gradients into new weights: clipping, loss scaling, the optimizers and the LR schedule.

Start with `optimizer.py`. It updates this rank's shards with the rules in `rules.py` (AdamW and
SGD) and `muon.py`. `gradients.py` has the gradient norm and the fp16 loss scale. `state.py`,
`rounding.py` and `kernels/` store the state in fewer bits, and `offload.py` in host memory.
"""
