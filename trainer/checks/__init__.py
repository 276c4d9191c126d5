"""Holds kernels and collectives to their references, for `meshmoe doctor` and for `auto`."""
