"""meshmoe's trainer.

The commands, the config keys and a run's files are public. Python names are internal and may
change, unless the manual lists them.
"""
