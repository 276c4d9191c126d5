"""Weights on their way in from a pretrained model, and out to one."""
