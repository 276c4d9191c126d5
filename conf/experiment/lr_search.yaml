# @package _global_
# With `-m`: Optuna looks for the learning rate with the lowest final evaluation loss.
defaults:
  - override /hydra/sweeper: optuna_tpe

hydra:
  sweeper:
    params:
      optimizer.lr: tag(log, interval(1e-4, 3e-2))
