"""`Callback`, the base of a user's class that is told of a run's steps, evaluations and saves.

    class StopWhenGood(meshmoe.Callback):
        def on_evaluation(self, run, metrics):
            if metrics["eval_loss"] < 2:
                run.stop("the loss is below 2")

A callback watches a run and may end it, but has no access to the model or the optimizer. So it
cannot change what is learnt. `run/callbacks.py` makes the calls.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshmoe.models.targets import TargetError, locate_for
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.stores import Location


@dataclass
class RunContext:
    """What a callback knows of its run, and how it stops it."""

    config: RunConfig  # resolved, as in the run's config.yaml
    folder: Location
    rank: int
    world_size: int
    step: int  # the step that has just been reported, or the one after which the run starts
    stop_reason: str | None = None  # of this callback's request on this rank, if it has made one

    def stop(self, reason: str = "") -> None:
        """Ask all ranks to save and stop, the next time that the host waits for the device."""
        self.stop_reason = str(reason)


class Callback:
    """Override any of these methods. Every rank builds an instance, and calls it in one order."""

    def on_start(self, run: RunContext) -> None:
        """Run before the first step of a new or a resumed run."""

    def on_step(self, run: RunContext, metrics: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Take the metrics of a step, and return any to add to its row."""

    def on_evaluation(
        self, run: RunContext, metrics: Mapping[str, Any]
    ) -> Mapping[str, float] | None:
        """Take the metrics of an evaluation, and return any to add to its row."""

    def on_save(self, run: RunContext, step: int, checkpoint: Location) -> None:
        """Take the step and the folder of a checkpoint that is complete."""

    def on_end(self, run: RunContext) -> None:
        """Run after the last save, whether the run has finished or was stopped."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should keep, as data that JSON can hold. Rank 0's is kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` returned, when the run resumes. It comes before `on_start`."""


_HOOKS = [name for name in vars(Callback) if not name.startswith("_")]


def check_callbacks(config: RunConfig) -> None:
    """Import the callbacks, and refuse wrong arguments and methods. None is constructed."""
    for index, section in enumerate(config.callbacks):
        key = f"callbacks[{index}]"
        try:
            found = locate_for(key, section, Callback)
        except TargetError as error:
            raise UserError(str(error)) from None
        for name in dir(found):
            if name.startswith("on_") and name not in _HOOKS and callable(getattr(found, name)):
                raise UserError(
                    f"{key}: {section._target_}.{name} would never be called. "
                    f"The methods are {listed(_HOOKS)}."
                )
        for name in filter(lambda n: inspect.isfunction(inspect.getattr_static(found, n)), _HOOKS):
            parameters = inspect.signature(getattr(Callback, name)).parameters
            try:
                inspect.signature(getattr(found, name)).bind(*parameters)
            except TypeError:
                raise UserError(
                    f"{key}: {section._target_}.{name} must take ({listed(parameters)})."
                ) from None
