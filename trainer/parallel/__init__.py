"""Turns one model into its share on one rank. `apply.py` holds the order of the steps."""
