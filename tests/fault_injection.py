"""`python -m tests.fault_injection COMMAND ...` runs meshmoe with the fault in $FAULT.

The faults are monkeypatches. Ranks import the main module again, so they are patched too.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

from meshmoe.trainer.cli.main import main
from meshmoe.trainer.run import attempt

FAULT = os.environ["FAULT"]


def inject():
    import torch.distributed as dist
    from torch.distributed.fsdp import FSDPModule

    from meshmoe.models.attention.base import Attention
    from meshmoe.models.moe.layer import Experts
    from meshmoe.trainer.engine import loop
    from meshmoe.trainer.engine.step import Stepper
    from meshmoe.trainer.run import driver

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
    elif FAULT == "hang":
        backward, calls = Stepper.backward, itertools.count(1)

        def asleep_at_step_two(*args, **kwargs):
            if next(calls) == 2 and dist.get_rank() == dist.get_world_size() - 1:
                time.sleep(1000)
            return backward(*args, **kwargs)

        Stepper.backward = asleep_at_step_two
    elif FAULT == "hang in a layer":
        attend, calls = Attention.forward, itertools.count(1)

        def asleep_in_a_layer(module, *args):
            if next(calls) == 20 and dist.get_rank() == 1:
                time.sleep(1000)
            return attend(module, *args)

        Attention.forward = asleep_in_a_layer
    elif FAULT == "dies at steps 4 and 6, once each":
        evaluate = driver._evaluate_if_due

        def dying(run, step, *args):
            if step in (4, 6) and dist.get_rank() == 1 and not Path(f"died at {step}").exists():
                Path(f"died at {step}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return evaluate(run, step, *args)

        driver._evaluate_if_due = dying
    elif FAULT == "slow save":
        save = driver._save
        driver._save = lambda *args: time.sleep(4) or save(*args)
    elif FAULT == "slow disk":
        fsync, calls = os.fsync, itertools.count(1)

        def slow_once(descriptor):
            if dist.get_rank() == 1 and next(calls) == 1:
                time.sleep(8)
            fsync(descriptor)

        os.fsync = slow_once
    elif FAULT == "late rank":
        joined = driver.init_distributed
        driver.init_distributed = lambda rank, *args: (
            time.sleep(2 * rank.index) or joined(rank, *args)
        )


if __name__ == "__main__":
    if FAULT == "killed in an export":
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    # Not before, so that this process imports torch while the fork server does, as a user's does.
    supervise = attempt.supervise
    attempt.supervise = lambda *args, **options: inject() or supervise(*args, **options)
    sys.exit(main())
else:
    inject()
