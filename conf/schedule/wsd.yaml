# Warmup-stable-decay: warm up, hold, and decay at the end.
kind: wsd
