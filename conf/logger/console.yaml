# The default: the console and `metrics.jsonl`.
kind: console
