"""`meshmoe train`: one run here, a sweep, a submission to SLURM, or one task of an srun."""

from collections.abc import Sequence

from meshmoe.launch.launcher import under_torchrun
from meshmoe.launch.slurm import queue, step
from meshmoe.trainer.cli.show import show_config
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.commands import train
from meshmoe.trainer.run.slurm_task import train_under_srun


def main(argv: Sequence[str]) -> int:
    app = App("train", argv, launches=True)
    if show_config(app):
        return 0
    if not app.args.multirun and app.defines_sweep():
        raise UserError("This recipe is a sweep: it sets hydra.sweeper.params. Add -m.")
    if app.args.multirun or app.slurm_config() is not None:
        from meshmoe.trainer.compose.multirun import Multirun
        from meshmoe.trainer.sweep.run import run_sweep

        run_sweep(Multirun(app))  # a single SLURM job is a sweep of one
        return 0
    if step.in_job_step() and not under_torchrun():
        return train_under_srun(app.config(), requeue_on=[queue.TIME_LIMIT_SIGNAL])
    train(app.config())
    return 0
