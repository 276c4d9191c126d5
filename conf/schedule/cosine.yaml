# The default: warm up, then decay.
kind: cosine
