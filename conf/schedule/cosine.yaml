# The default: warm up, then decay along a cosine.
kind: cosine
