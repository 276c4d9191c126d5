# Hydra's Optuna sweeper, seeded: the same command proposes the same trials, and so resumes.
defaults:
  - optuna
  - _self_

sampler:
  seed: 0
direction: minimize
n_trials: 20
n_jobs: 1
