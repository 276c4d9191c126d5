"""Tensor routines with no parameters of their own."""
