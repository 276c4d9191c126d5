# Warm up, hold, and decay at the end.
kind: wsd
