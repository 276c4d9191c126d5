"""Runs sweeps (`meshmoe train -m`), on this machine or on SLURM, and submits single SLURM jobs.

Start with `run.py`, which validates every job, runs them and prints the summary. `jobs.py` defines
a job and names its folder. For SLURM, `resources.py` works out what to request, `slurm.py` submits
the jobs and `monitor.py` waits for them. `doctor_job.py` submits `meshmoe doctor` in the same way.
"""
