"""What a run measures, and where that goes.

Follow one step's metrics: tally.py sums them on the device and all-reduces them. On rank 0,
`RunLog` in log.py turns the totals into a row, for `metrics.jsonl` (jsonl.py), the console
(console.py) and wandb or TensorBoard (loggers/). load.py and mfu.py derive some of its values.

folder.py names the files in a run's folder, summary.py writes the start-up summary, and
profile.py runs the profiler.
"""
