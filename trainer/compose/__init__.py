"""Turns a command line and YAML files into a typed `RunConfig`. Only this package imports Hydra.

Start with `app.py`, which has Hydra merge the presets, the recipe and the overrides. `resolve.py`
then fills in what the user has left open: the settings of a loaded model (`inherit.py`) and the
defaults that depend on the run (`defaults.py`). `multirun.py` expands `-m` into a sweep's jobs.
"""
