"""`parallel=auto`: settles all that `parallel.search` leaves open, before the run is checked."""

import contextlib
from dataclasses import replace

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import parse
from meshmoe.trainer.display import human_bytes
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner import report
from meshmoe.trainer.planner.probe.cluster import machine_for
from meshmoe.trainer.planner.ranking import fitting
from meshmoe.trainer.planner.search.choice import Choice
from meshmoe.trainer.planner.search.search import Search


def _saved_config(config: RunConfig) -> RunConfig | None:
    """That of the checkpoint from which the run goes on. What is wrong with one is said later."""
    places = config.run_dir, config.checkpoint.resume_from
    with contextlib.suppress(UserError):
        for state in filter(None, map(history.newest_state, places)):
            return parse(RunConfig, state.config)
    return None


def _kept(search: Search, saved: RunConfig) -> tuple[Choice | None, list[str]]:
    ranks = search.machine.world_size
    if saved.parallel.world_size != ranks:
        cause = f"the checkpoint is of {saved.parallel.world_size} ranks, and there are {ranks}"
    elif search.space.nearest(choice := Choice.of(saved)) != choice:
        cause = "the checkpoint's is not among those that this command allows"
    else:
        estimate = search.estimate(choice)
        lines = report.labelled("chose", report.layout_words(estimate.setting))
        lines += report.labelled("why", "a resumed run on the same ranks keeps its layout")
        if estimate.excess:
            over = f"it may need {human_bytes(estimate.excess)} too much. Pin another to leave it"
            lines += report.labelled("note", over)
        return choice, lines
    return None, report.labelled("note", f"the layout is chosen anew: {cause}")


def choose_layout(
    config: RunConfig, separates_documents: bool, allocation: tuple[int, int, str] | None
) -> tuple[RunConfig, list[str]]:
    """Also the lines that say why. With an `allocation`, it is only for checking the run."""
    started = allocation[:2] if allocation else None
    search = Search(config, machine_for(config, started, measures=False), separates_documents)
    ranks = search.machine.world_size
    if config.cluster.gpu is None and config.cluster.calibration is None:
        if allocation:  # its devices are not known here
            return search.any_layout().applied(config, ranks), []
        if search.machine.nodes > 1 and rank_from_environment() is None:
            raise UserError(
                f"A run on {search.machine.nodes} nodes needs a launcher, such as "
                "hydra/launcher=slurm. For ranks on this machine, set only parallel.world_size."
            )
    saved = _saved_config(config)
    choice, lines = _kept(search, saved) if saved else (None, [])
    if saved and choice:
        # A choice holds only the kinds of recompute that the cost model knows.
        plan = (saved if "recompute" in config.parallel.search else config).recompute_plan
        return replace(choice.applied(config, ranks), recompute_plan=plan), lines
    search.any_layout()  # a refusal need not wait for the machine to be measured
    search = Search(config, machine_for(config, started), separates_documents)
    fit = fitting(search, submitted=allocation is not None)
    return fit[0].choice.applied(config, ranks), [*report.why(search, fit), *lines]
