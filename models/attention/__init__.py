"""Token mixers: the modules that look across the tokens of a sequence.

`mixer.py` is their interface, and `base.py` what GQA (`gqa.py`) and MLA (`mla.py`) share. Each of
those two applies RoPE in its `project`, with the tables of `rope.py`. `sdpa.py` runs the softmax
attention itself, with the kernel that `kernels.py` chooses. `recurrent.py` has the mixers of hybrid
models, Gated DeltaNet and Mamba-2.
"""
