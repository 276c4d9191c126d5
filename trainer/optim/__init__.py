"""Turns gradients into new weights: clipping, loss scaling, the optimizers and the LR schedule.

Start with `optimizer.py`. It updates this rank's fp32 shards with the rules in `rules.py` (AdamW
and SGD) and `muon.py`. `gradients.py` has the gradient norm and the fp16 loss scale.
"""
