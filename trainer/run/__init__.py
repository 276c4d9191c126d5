"""One training run, from a config to its last checkpoint.

Start with `attempt.py`, which calls the checks in `preflight.py`, starts the ranks and restarts
them after a failure. `driver.py` is what each rank then does. It uses `resume.py` to find where the
run starts, `state.py` to save and restore it, and `callbacks.py` to call a user's classes.
"""
