"""Everything between a command line and a trained model.

To follow a run, read `cli/train.py`, then `run/` (the checks, the ranks and what each rank does),
then `engine/` (one step), then `parallel/` (how the model is sharded).

The commands, the config keys and a run's files are public. The Python names in here are internal
and may change: the public ones are those of `meshmoe` itself.
"""
