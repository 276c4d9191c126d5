"""`meshmoe train`"""

from collections.abc import Sequence

from meshmoe.launch.launcher import under_torchrun
from meshmoe.launch.slurm import requeue, step
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.attempt import check_and_attempt
from meshmoe.trainer.run.slurm_task import train_as_a_task


def main(argv: Sequence[str]) -> int:
    app = App("train", argv, trains=True)
    if app.show():
        return 0
    if not app.args.multirun and app.wants_a_sweep():
        raise UserError("This recipe is a sweep: it sets hydra.sweeper.params. Add -m.")
    if app.args.multirun or app.slurm(app.composed()) is not None:
        from meshmoe.trainer.sweep.run import run_sweep

        return run_sweep(app)
    if step.in_a_step() and not under_torchrun():
        return train_as_a_task(app.config(), requeue_on=[requeue.WARNING])
    train(app.config())
    return 0


def train(config: RunConfig) -> float | None:
    """Returns the final evaluation loss, or else the final training loss."""
    ending = check_and_attempt(config)
    if ending.stop_signal:
        # A script's next command must not go on. But torchrun restarts what fails.
        raise SystemExit(0 if under_torchrun() else 128 + ending.stop_signal)
    return ending.loss
