"""A run's settings, as frozen dataclasses. No torch is imported, so help and errors are instant.

Start at `RunConfig` in run.py, whose sections are defined in train.py, data.py, parallel.py,
plans.py and operations.py. The string under a field is its entry in docs/config.md, which
reference.py generates. schema.py parses plain data into the dataclasses.

layout.py and stages.py do the arithmetic of ranks and pipeline stages, and patterns.py matches
module names. A `Job`, in job.py, is a config with every `auto` resolved.
"""
