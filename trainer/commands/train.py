"""`meshmoe train`"""

from collections.abc import Sequence

from launch.launcher import under_torchrun
from launch.slurm import requeue, step
from trainer.commands.attempt import check_and_attempt
from trainer.commands.compose.app import App
from trainer.commands.slurm_task import train_as_a_task
from trainer.config.run import RunConfig
from trainer.errors import UserError


def main(argv: Sequence[str]) -> int:
    app = App("train", argv, trains=True)
    if app.show():
        return 0
    if not app.args.multirun and app.wants_a_sweep():
        raise UserError("This recipe is a sweep: it sets hydra.sweeper.params. Add -m.")
    if app.args.multirun or app.slurm(app.composed()) is not None:
        from trainer.commands.sweep.run import run_sweep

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
