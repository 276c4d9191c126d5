"""SLURM, with no knowledge of training.

On the login node, `submit.py` writes and submits batch scripts, which run the copy of the code that
`snapshot.py` makes. Inside a task, `step.py` reads the rank and the rendezvous address from srun's
variables. Both sides query and requeue jobs through `queue.py`.
"""
