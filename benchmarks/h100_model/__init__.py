"""A roofline model of a training step on H100s, over the launches of the real code."""
