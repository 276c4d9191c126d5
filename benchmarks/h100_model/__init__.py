"""A roofline model of a training step on H100s, over the launches of the real code.

Start with `trace`, which records the launches of real steps on a pretended GPU. `costs`,
`triton_costs` and `inductor` give each launch a time, and `model` adds them up to a step.
"""
