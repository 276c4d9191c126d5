# Warm up, then hold.
kind: constant
