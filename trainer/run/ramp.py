"""Fits `train.batch_size_ramp` to the checkpoint from which a run continues.

The sizes that a run has left behind put no limit on its layout, so it may resume on more ranks than
its first batches had sequences. And a branch may change the ramp, but not what it has trained on.
"""

from collections.abc import Sequence
from dataclasses import replace

from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.config.batch_sizes import BatchSizes
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.micro_batch import choose_micro_batch
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.train import TrainConfig
from meshmoe.trainer.errors import UserError


def with_ramp(config: RunConfig, ramp: Sequence[tuple[int, int]]) -> RunConfig:
    """Return the config with another ramp."""
    return replace(config, train=replace(config.train, batch_size_ramp=list(ramp)))


def with_ramp_ahead(config: RunConfig, state: RunState | None) -> RunConfig:
    """Return the config with only the part of its ramp that comes after `state`."""
    done, final = state.step if state else 0, config.train.global_batch_size
    ahead = [(last, size) for last, size in config.train.batch_size_ramp if last > done]
    if (largest := max((size for _, size in ahead), default=0)) > final:
        raise UserError(
            f"train.batch_size_ramp rises to {largest}, and train.global_batch_size, which follows "
            f"it, is {final}. Set that to {largest} or more."
        )
    return with_ramp(config, ahead)


def ramp_offset(train: TrainConfig, state: RunState | None) -> int:
    """Return how many more samples `state` has trained on than these batch sizes imply.

    It is 0 for a run that has never had a ramp, whose schedule counts steps.
    """
    if state is None:
        return 0
    saved = state.config["train"]
    before = BatchSizes(saved["global_batch_size"], saved.get("batch_size_ramp", []))
    if not (before.ramp or train.batch_size_ramp or state.ramp_offset):
        return 0
    return state.ramp_offset + before.samples(state.step) - train.batch_sizes.samples(state.step)


def require_ramp_fits(job: Job, state: RunState) -> None:
    """Refuse a layout that cannot run the steps after `state`, as after a rollback into a ramp."""
    train = with_ramp_ahead(job.config, state).train
    train = replace(train, micro_batch_size=job.micro_batch_size)
    if train.batch_size_ramp:
        choose_micro_batch(train, job.stages, job.layout.size("data"))
