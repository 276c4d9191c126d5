"""wandb and TensorBoard, which run in a separate process so that they cannot stall or end a run.

Start at process.py. wandb.py and tensorboard.py each define a `Writer`, and only that process
imports them. rollback.py decides when a resumed run needs a new wandb id.
"""
