"""Implements `parallel=auto`: chooses what `parallel.search` leaves open, before a run starts."""

import contextlib
from dataclasses import replace

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.config.job import TeacherModel
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import parse
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.display import human_bytes
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner import report
from meshmoe.trainer.planner.probe.cluster import machine_for
from meshmoe.trainer.planner.probe.images import sample_images
from meshmoe.trainer.planner.probe.profiler import Profiler, typical_document_length
from meshmoe.trainer.planner.search.best_first import Estimate, Search
from meshmoe.trainer.planner.search.ranking import fitting
from meshmoe.trainer.planner.search.savings import ways_to_spare_recompute
from meshmoe.trainer.planner.search.vision import make_search
from meshmoe.trainer.planner.search.vision_space import any_layout
from meshmoe.trainer.stores import absolute


def choose_layout(
    config: RunConfig,
    state: RunState | None,
    corpus: Corpus,
    allocation: tuple[int, int, str] | None,
    teacher: TeacherModel | None,
) -> tuple[RunConfig, list[str]]:
    """Return the config with its layout chosen, and lines that say why.

    `state` is that of the checkpoint which the run continues, if any. With an `allocation` (a SLURM
    job's nodes and ranks on each), the result is only for checking the run: the job plans again
    when it starts.
    """
    started, saved = allocation[:2] if allocation else None, _checkpoint_config(state)
    if saved and config.ep_plan.load_from:
        config = _without_lost_load(config, saved)
    machine = machine_for(config, started, measures=False)
    images = sample_images(config, corpus)
    profile = Profiler(config, machine, typical_document_length(config, corpus), teacher, images)
    search, has_images = make_search(config, machine, profile), images is not None
    if config.cluster.gpu is None and config.cluster.calibration is None:
        if allocation:  # its devices are not known here
            return any_layout(config, machine, has_images=has_images), []
        if machine.nodes > 1 and rank_from_environment() is None:
            raise UserError(
                f"A run on {machine.nodes} nodes needs a launcher, such as "
                "hydra/launcher=slurm. For ranks on this machine, set only parallel.world_size."
            )
    kept, lines = _checkpoint_layout(search, saved) if saved else (None, [])
    if saved and kept:
        # A choice holds only the kinds of recompute that the cost model knows.
        plan = (saved if "recompute" in config.parallel.search else config).recompute_plan
        return replace(kept.applied(config), recompute_plan=plan), lines
    any_layout(config, machine, has_images=has_images)  # a refusal need not wait for measurements
    search = make_search(config, machine_for(config, started), profile)
    fit = fitting(search, submitted=allocation is not None)
    reasons = *report.explain_choice(search, fit), *ways_to_spare_recompute(search, fit[0])
    return fit[0].applied(config), [*reasons, *lines]


def _checkpoint_config(state: RunState | None) -> RunConfig | None:
    """Return the config of the checkpoint that the run resumes. A bad one is reported later."""
    if state is not None:
        with contextlib.suppress(UserError):
            return parse(RunConfig, state.config)
    return None


def _without_lost_load(config: RunConfig, saved: RunConfig) -> RunConfig:
    """Let a run resume with the replicas that it had, if what it was planned from has gone."""
    plan = config.ep_plan
    if plan.load_from and absolute(plan.load_from, "ep_plan.load_from").exists():
        return config
    slots = saved.ep_plan.spare_slots if plan.redundant_experts == "auto" else plan.spare_slots
    return replace(config, ep_plan=replace(plan, load_from=None, redundant_experts=slots))


def _checkpoint_layout(search: Search, saved: RunConfig) -> tuple[Estimate | None, list[str]]:
    """Return the checkpoint's layout if the run can keep it, and lines that say so or why not."""
    ranks = search.machine.world_size
    if saved.parallel.world_size != ranks:
        cause = f"the checkpoint is of {saved.parallel.world_size} ranks, and there are {ranks}"
    elif (estimate := search.resumed(saved)) is None:
        cause = "the checkpoint's is not among those that this command allows"
    else:
        lines = report.labelled("chose", report.describe_layouts(estimate))
        lines += report.labelled("why", "a resumed run on the same ranks keeps its layout")
        if estimate.excess:
            over = f"it may need {human_bytes(estimate.excess)} too much. Pin another to leave it"
            lines += report.labelled("note", over)
        return estimate, lines
    return None, report.labelled("note", f"the layout is chosen anew: {cause}")
