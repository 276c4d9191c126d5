"""The cost model: the peak memory and the step time of one layout, in about a millisecond.

What a block saves, computes and sends comes from a trace (`profile.py`), scaled to the layout
(`setting.py`). Formulas cover what surrounds the blocks: the dispatcher's buffers (`experts.py`),
FSDP's and the loss's (`memory/`), pipeline schedules (`schedule.py`) and the links (`timing.py`).
`encoder.py` costs a vision encoder, and `vision.py` adds it to the decoder.
Nothing here imports torch.
"""
