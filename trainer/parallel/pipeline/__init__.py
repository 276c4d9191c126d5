"""Pipeline parallelism: `schedules.py` orders the work, and `runtime.py` runs it."""
