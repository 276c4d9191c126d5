# Also an event file, for `tensorboard --logdir runs`.
kind: tensorboard
