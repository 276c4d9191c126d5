"""`python -m tests.planted COMMAND ...` is meshmoe with the fault that $FAULT names.

Ranks import the main module again, so the fault reaches them too.
"""

import os
import sys
import time

import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from models.moe.experts import Experts
from trainer import loop
from trainer.commands import train_rank
from trainer.commands.cli import main

FAULT = os.environ["FAULT"]

if FAULT == "expert divisor":
    divide = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = lambda unit, factor: divide(
        unit, 2.0 if isinstance(unit, Experts) else factor
    )
elif FAULT == "exception":
    batches = loop.Run.batches

    def failing(run, step):
        if step == 2 and dist.get_rank() == 1:
            raise ZeroDivisionError("planted on rank one")
        return batches(run, step)

    loop.Run.batches = failing
elif FAULT == "late rank":
    joined = train_rank.joined
    train_rank.joined = lambda rank, *args: time.sleep(2 * rank.index) or joined(rank, *args)

if __name__ == "__main__":
    sys.exit(main())
