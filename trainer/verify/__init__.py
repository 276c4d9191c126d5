"""Holds a layout to the one rule: it learns what one process learns."""
