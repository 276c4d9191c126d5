"""`make gpu-check`: checks and times meshmoe on one GPU in 8 minutes, and installs nothing.

Start with `parts`, which lists what runs. `runner` runs each part within its time, and `report`
writes the result. `layer`, `profile` and `training` are parts.
"""
