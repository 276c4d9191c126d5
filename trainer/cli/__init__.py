"""The commands, one file each. A command parses its arguments, calls the library and prints.

`main.py` dispatches to them. They import torch late, so that help and most errors are instant.
"""
