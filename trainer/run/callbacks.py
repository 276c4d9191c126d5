"""Calls a run's callbacks on one rank, and has the ranks agree on what follows from that.

The host runs ahead of the device, so steps are reported in bursts, and the model is as a step left
it only at the end of one. There the ranks exchange what only some of them know: a request to stop,
an exception, and that rank 0 has published a checkpoint. A run with no callbacks exchanges nothing.
"""

import inspect
import json
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from meshmoe.launch.rank import Rank
from meshmoe.models.targets import instantiate
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.checkpoint.saver import Saver
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.engine.callback import Callback, RunContext
from meshmoe.trainer.engine.loop import StepResult
from meshmoe.trainer.engine.vote import FAULT, StopVote
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.log import loss_metrics


@dataclass
class _Entry:
    """One callback of the run."""

    name: str  # its `_target_`, numbered if an earlier one has the same
    callback: Callback
    context: RunContext
    state: str  # as JSON: the last that it gave, or else the checkpoint's
    has_failed: bool = False


class Callbacks:
    """A rank's callbacks. All ranks must make the same calls."""

    def __init__(
        self, job: Job, rank: Rank, vote: StopVote, saver: Saver, state: RunState | None
    ) -> None:
        """Construct the callbacks, give them their saved `state`, and start them."""
        self._job, self._rank, self._vote, self._saver = job, rank, vote, saver
        self._tokens, step = (state.tokens, state.step) if state else (0, 0)
        self._reported_save = 0
        self._entries: list[_Entry] = []
        context = RunContext(job.resolved_config(), saver.run_dir, rank.index, job.world_size, step)
        saved, targets = state.callbacks if state else {}, list[str]()
        for index, section in enumerate(job.config.callbacks):
            targets.append(name := section._target_)
            if targets.count(name) > 1:
                name += f"#{targets.count(name)}"
            try:
                callback = instantiate(f"callbacks[{index}]", section, Callback)
                entry = _Entry(name, callback, replace(context), saved.get(name, "{}"))
                if name in saved:
                    callback.load_state_dict(json.loads(entry.state))
                callback.on_start(entry.context)
            except (Exception, SystemExit) as error:  # no step has been taken, so nothing is lost
                raise UserError(self._describe(name, error)) from None
            self._entries.append(entry)

    def on_step(self, result: StepResult, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Report a step's totals and other `metrics`, and return those that the callbacks add."""
        if not self._entries:
            return {}
        totals = result.outcome.totals
        self._tokens += totals.tokens
        row = {**loss_metrics(totals), **metrics, "dropped_fraction": totals.dropped_fraction}
        row["tokens_per_second"] = totals.tokens / result.seconds
        return self._report("on_step", result.step, row | totals.load.imbalance("expert_imbalance"))

    def on_evaluation(self, step: int, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Report an evaluation, if there are `metrics`, and return those that the callbacks add."""
        return self._report("on_evaluation", step, metrics) if metrics else {}

    def with_stop(self, result: StepResult) -> StepResult:
        """Return the result, with the stop that any rank's callbacks have asked for or caused."""
        job, step = self._job, result.step
        if not (self._entries and (result.stop_signal or job.pauses_at(step))):
            return result
        self.report_save()
        result = self._agreed(result)
        if result.stops or job.saves_at(step):
            # The save that follows may prune the one in the background, so report that first.
            self._saver.wait()
            self.report_save()
            result = self._agreed(result)
        return result

    def report_save(self) -> None:
        """Report the newest checkpoint, if it has been completed since the last call."""
        if not self._entries:
            return
        # The other ranks have finished their files before rank 0 publishes the folder.
        newest = self._saver.last_saved if self._rank.index == 0 else 0
        if step := self._vote.first(newest if newest > self._reported_save else None):
            self._reported_save, folder = step, history.folder_for(self._saver.run_dir, step)
            self._call(lambda entry: entry.callback.on_save(entry.context, step, folder))

    def on_end(self) -> None:
        """Report that the run has ended."""
        self._call(lambda entry: entry.callback.on_end(entry.context))

    def states(self) -> dict[str, str]:
        """Return each callback's state for a checkpoint, as JSON, which may hold an infinity."""

        def update(entry: _Entry) -> None:
            state = entry.callback.state_dict()
            try:
                entry.state = json.dumps(state)
            except (TypeError, ValueError) as error:
                raise UserError(f"state_dict must return what JSON can hold: {error}.") from None

        self._call(update)
        return {entry.name: entry.state for entry in self._entries if entry.state != "{}"}

    def _agreed(self, result: StepResult) -> StepResult:
        if self._vote.first_fault():
            return replace(result, stop_signal=FAULT, stop_reason=None)
        asked = (entry for entry in self._entries if entry.context.stop_reason is not None)
        reasons = (f"{entry.name}: {entry.context.stop_reason}" for entry in asked)
        reason = self._vote.first(next(reasons, "").removesuffix(": "))
        return replace(result, stop_reason=reason) if result.step < self._job.steps else result

    def _report(self, hook: str, step: int, metrics: Mapping[str, Any]) -> dict[str, float]:
        added: dict[str, float] = {}

        def report(entry: _Entry) -> None:
            entry.context.step = step
            row = {"step": step, "tokens": self._tokens, **metrics}
            added.update(_as_metrics(hook, getattr(entry.callback, hook)(entry.context, row)))

        self._call(report)
        return added

    def _call(self, method: Callable[[_Entry], None]) -> None:
        """Call each callback. One that raises is not called again, and the run saves and fails."""
        for entry in self._entries:
            try:
                if not entry.has_failed:
                    method(entry)
            except (Exception, SystemExit) as error:
                entry.has_failed = True
                self._vote.report(self._describe(entry.name, error))

    def _describe(self, name: str, error: BaseException) -> str:
        """Return a message with the user's part of the traceback."""
        heading = f"The callback {name} failed on rank {self._rank.index}:"
        if isinstance(error, UserError):
            return f"{heading} {error}"
        trace = traceback.TracebackException.from_exception(error)
        ours = __file__, inspect.getfile(instantiate)
        trace.stack[:] = [frame for frame in trace.stack if frame.filename not in ours]
        return f"{heading}\n{''.join(trace.format()).rstrip()}"


def _as_metrics(hook: str, returned: Any) -> dict[str, float]:
    """Return a hook's metrics under their names in the log."""
    try:
        items = () if returned is None else returned.items()
        return {f"callback/{name}": float(value) for name, value in items}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        shown = f"{returned!r:.80}"
        raise UserError(f"{hook} must return None or a dict of numbers, not {shown}.") from None
