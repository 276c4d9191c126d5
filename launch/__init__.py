"""Starts, supervises and stops the ranks of a run. Nothing here imports torch or knows of models.

Start with `rank.py`, which says what a rank is. `local.py` starts ranks on this machine, each
running `child.py`. `launcher.py` covers ranks that torchrun or srun has started, with
`failures.py`, `network.py`, `torchrun.py` and `slurm/`. `stop.py` turns signals into a request to
save and exit, `watchdog.py` diagnoses hangs, and `cpu.py` tunes a rank's threads and allocator.
"""
