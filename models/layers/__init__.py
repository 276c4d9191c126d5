"""The dense building blocks, and how a module describes itself to the parallel code."""
