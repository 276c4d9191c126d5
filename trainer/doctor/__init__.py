"""`meshmoe doctor`: checks and times a machine's kernels and collectives on every rank.

Start with `coordinator`, which runs on rank 0 and tells each rank's `agent` what to check. They
communicate only through a TCP `store`, so the doctor still reports when NCCL hangs. The checks are
in `suite` and `collectives`, and `stragglers` and `report` turn the results into findings.
"""
