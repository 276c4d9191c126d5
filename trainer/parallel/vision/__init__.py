"""The vision encoder as a component with a layout of its own, on the decoder's ranks or apart.

A step has three phases, as proposed for Megatron-LM's MIMO models: the encoder's forward pass over
the step's images, the decoder's passes on detached features, and the encoder's backward pass.
`schedule.py` gives each image a rank, `exchange.py` moves the features and their gradients, and
`encoder.py` runs the passes.
"""
