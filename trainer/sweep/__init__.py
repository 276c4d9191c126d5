"""`meshmoe train -m`, and any submission to SLURM: several jobs, from their checks to the table."""
