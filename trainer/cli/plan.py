"""`meshmoe plan`: lists the layouts that fit a run on a cluster, fastest first."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.checkpoint.history import continued_state
from meshmoe.trainer.cli.show import show_config
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.train import count_steps
from meshmoe.trainer.data.corpus import Corpus, open_corpus
from meshmoe.trainer.display import human_bytes, table
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.planner import report
from meshmoe.trainer.planner.options import HELP, Options, split_options
from meshmoe.trainer.planner.probe import validate
from meshmoe.trainer.planner.probe.cluster import calibrate_this_machine, machine_for
from meshmoe.trainer.planner.probe.images import sample_images
from meshmoe.trainer.planner.probe.profiler import Profiler, typical_document_length
from meshmoe.trainer.planner.search.best_first import Estimate
from meshmoe.trainer.planner.search.ranking import NothingFits, fitting
from meshmoe.trainer.planner.search.savings import ways_to_spare_recompute
from meshmoe.trainer.planner.search.vision import make_search
from meshmoe.trainer.planner.search.vision_space import any_layout
from meshmoe.trainer.run.preflight import prepare_job, teacher_of, with_vocabulary
from meshmoe.trainer.run.ramp import ramp_offset, with_ramp_ahead

_SHOWN = 5

Entry = dict[str, Any]  # one layout, as `+json` writes it


def main(argv: Sequence[str]) -> int:
    options, rest = split_options(argv)
    app = App("plan", rest)
    if app.args.help:
        print(HELP)
    if show_config(app):
        return 0
    rank = rank_from_environment()
    is_first_rank = rank is None or rank.index == 0
    if options.calibrate:
        calibration = calibrate_this_machine(app.config())
        if is_first_rank:
            _write(options.calibrate, calibration.to_json())
            print(f"Plan with cluster.calibration={shlex.quote(str(options.calibrate))}")
    elif is_first_rank:
        _plan(app.config(), options)
    return 0


def _plan(config: RunConfig, options: Options) -> None:
    corpus, train, state = _corpus_if_needed(config), config.train, continued_state(config)
    config, steps = with_ramp_ahead(config, state), None  # the steps are of the final batch size
    if corpus is not None:
        config = with_vocabulary(config, corpus)
    if corpus is not None or not train.epochs:
        samples, offset = 0 if corpus is None else len(corpus.train), ramp_offset(train, state)
        steps = train.batch_sizes.full_steps(count_steps(train, samples, offset), offset)
    # Refuse what can be refused before the machine is measured and the model is traced.
    machine = machine_for(config, measures=False)
    images = sample_images(config, corpus)
    any_layout(config, machine, has_images=images is not None)
    if options.measure:
        validate.require_measurable(config, machine)

    document_length = typical_document_length(config, corpus)
    profile = Profiler(config, machine, document_length, teacher_of(config), images)
    search = make_search(config, machine_for(config), profile)
    try:
        fit = fitting(search)
    except NothingFits as error:
        if options.rehearse and _fits_when_traced(error.smallest, steps, options):
            return
        _save(options, [])
        raise
    print(*report.heading(search, len(fit)), sep="\n", flush=True)
    if options.measure:
        measured = validate.measured(fit[: options.measure], prepare_job)
        ranked = [(one, _entry(one, steps, **result._asdict())) for one, result in measured]
    else:
        ranked = [(one, _entry(one, steps)) for one in (fit if options.json else fit[:_SHOWN])]
    if not ranked:
        _save(options, [])
        raise UserError("No layout ran to the end within the memory. The lines above say why.")
    print(*_result_lines(ranked[: options.measure or _SHOWN]), sep="\n", flush=True)

    for line in ways_to_spare_recompute(search, fit[0]):
        print(line)
    notes = list(report.notes(search, measured=bool(options.measure)))
    if steps is None:
        notes.append("the time to finish is not known: train.epochs needs the data")
    if corpus is None and (config.data.mask_documents or config.data.kind in ("tokens", "mixture")):
        notes.append("the data could not be read, so each sequence is taken for one document")
    for note in notes:
        print(*report.labelled("note", note), sep="\n", flush=True)
    if options.rehearse:
        best, entry = ranked[0]
        entry["rehearsed"] = validate.rehearsed(best)
        print("", *validate.rehearsal_lines(best, entry["rehearsed"]), sep="\n")
    _save(options, [entry for _, entry in ranked])


def _corpus_if_needed(config: RunConfig) -> Corpus | None:
    """Open the data if it matters. It must exist if it gives the vocabulary or the images."""
    names_data = config.data.path or config.data.sources
    if config.model.vocab_size is None or (config.model.vision and names_data):
        return open_corpus(config)
    may_be_packed = config.data.mask_documents or config.data.kind in ("tokens", "mixture")
    try:
        return open_corpus(config) if config.train.epochs or may_be_packed else None
    except UserError:
        return None


def _fits_when_traced(smallest: Estimate, steps: float | None, options: Options) -> bool:
    """Trace a layout that the estimate rules out. If it fits after all, print and save it."""
    entry = _entry(smallest, steps) | {"rehearsed": validate.rehearsed(smallest)}
    print(*validate.rehearsal_lines(smallest, entry["rehearsed"]), sep="\n")
    peak = entry["rehearsed"]["peak_memory_bytes"] + smallest.memory.parts.margin
    if peak > smallest.setting.workload.machine.usable:
        return False
    print(f"\nAs traced, {report.describe_layouts(smallest)} fits.")
    print(f"Add {shlex.join(entry['overrides'])}")
    _save(options, [entry | {"peak_memory_bytes": round(peak)}])
    return True


def _save(options: Options, entries: list[Entry]) -> None:
    if options.json:
        _write(options.json, f"{json.dumps(entries, indent=1)}\n".encode())


def _write(path: Path, content: bytes) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _entry(estimate: Estimate, steps: float | None, **measured: Any) -> Entry:
    """Describe a layout. Figures that were `measured` replace the predicted ones."""
    setting, memory = estimate.setting, estimate.memory
    config, time_parts = setting.workload.config, estimate.time._asdict()
    if not (parts := report.parts(estimate)):
        del time_parts["encoder"]
    predicted = {
        "peak_memory_bytes": round(memory.peak),
        "tokens_per_second": estimate.tokens_per_second,
        "sent_bytes": round(sum(estimate.sent_bytes.values())),
    }
    figures = predicted | {key: value for key, value in measured.items() if value is not None}
    speed = figures["tokens_per_second"]
    step_tokens = config.train.global_batch_size * config.train.seq_length
    return {
        "overrides": estimate.overrides(),
        **figures,
        "mfu": report.mfu(estimate, speed),
        "seconds_to_finish": steps * step_tokens / speed if steps else None,
        "measured": bool(measured),
        **({"predicted": predicted} if measured else {}),
        "memory_parts": {name: round(size) for name, size in memory.parts._asdict().items()},
        "time_parts": time_parts,
        **({"parts": parts} if parts else {}),
    }


def _result_lines(ranked: list[tuple[Estimate, Entry]]) -> Iterator[str]:
    """Yield the table of layouts, their overrides, and the best one's memory and time by part."""
    best, measured = ranked[0][0], ranked[0][1]["measured"]
    speeds = ["measured tokens/s", "predicted"] if measured else ["tokens/s"]
    rows = [["", "memory", *speeds, "MFU", "to finish", "layout"]]
    for number, (estimate, entry) in enumerate(ranked, 1):
        speeds = [f"{entry['tokens_per_second']:,.0f}"]
        if measured:
            speeds.append(f"{estimate.tokens_per_second:,.0f}")
        seconds = entry["seconds_to_finish"]
        rows.append(
            [
                str(number),
                human_bytes(entry["peak_memory_bytes"]),
                *speeds,
                f"{entry['mfu']:.0%}",
                report.duration(seconds) if seconds else "?",
                report.describe_layouts(estimate),
            ]
        )
    yield ""
    yield from table(rows, "r" * (len(rows[0]) - 1) + "l")
    yield "\noverrides, to add to the same arguments of train.py"
    for number, (_, entry) in enumerate(ranked, 1):
        yield f"{number}  {shlex.join(entry['overrides'])}"
    yield f"\npredicted memory of 1: {human_bytes(best.memory.peak)} at the fullest rank's peak"
    yield from report.memory_lines(best)
    yield f"predicted time of 1: {report.duration(best.time.total)} a step"
    yield from report.time_lines(best)
    if report.parts(best):
        yield "predicted parts of 1, each on its busiest rank"
        yield from report.part_lines(best)
