"""`meshmoe plan`"""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.cli.show import show_config
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.train import count_steps
from meshmoe.trainer.data.corpus import Corpus, open_corpus
from meshmoe.trainer.display import human_bytes
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.planner import report
from meshmoe.trainer.planner.cost.traffic import sent_bytes
from meshmoe.trainer.planner.options import HELP, Options, split_options
from meshmoe.trainer.planner.probe import trials
from meshmoe.trainer.planner.probe.cluster import machine_for, measure_anew
from meshmoe.trainer.planner.ranking import NothingFits, fitting
from meshmoe.trainer.planner.search.search import Estimate, Search
from meshmoe.trainer.run.preflight import with_vocabulary

_SHOWN = 5

Entry = dict[str, Any]


def main(argv: Sequence[str]) -> int:
    options, rest = split_options(argv)
    app = App("plan", rest)
    if app.args.help:
        print(HELP)
    if show_config(app):
        return 0
    rank = rank_from_environment()
    if options.calibrate:
        calibration = measure_anew(app.config())
        if rank is None or rank.index == 0:
            _write(options.calibrate, calibration.encoded())
            print(f"Plan with cluster.calibration={shlex.quote(str(options.calibrate))}")
    elif rank is None or rank.index == 0:
        _plan(app.config(), options)
    return 0


def _write(path: Path, content: bytes) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _corpus(config: RunConfig) -> Corpus | None:
    """Only the vocabulary cannot do without it, so a run can be planned far from its data."""
    if config.model.vocab_size is None:
        return open_corpus(config)
    try:
        matters = config.train.epochs or config.data.kind in ("tokens", "mixture")
        return open_corpus(config) if matters else None
    except UserError:
        return None


def _plan(config: RunConfig, options: Options) -> None:
    corpus, train = _corpus(config), config.train
    if corpus is not None:
        config = with_vocabulary(config, corpus)
    steps = (
        None
        if train.epochs and not corpus
        else count_steps(train, len(corpus.train) if corpus else 0)
    )
    apart = corpus.separates_documents if corpus else config.data.mask_documents
    unmeasured = machine_for(config, measures=False)
    Search(config, unmeasured).any_layout()
    if options.measure:
        trials.require_here(config, unmeasured)
    search = Search(config, machine_for(config), apart)
    try:
        fit = fitting(search)
    except NothingFits as error:
        if options.rehearse and _fits_when_traced(error.smallest, steps, options):
            return
        _save(options, [])
        raise
    print(*report.heading(search, len(fit)), sep="\n", flush=True)
    ranked = [(one, _entry(one, steps)) for one in fit[: None if options.json else _SHOWN]]
    if options.measure:
        measured = trials.measured(fit[: options.measure])
        ranked = [(one, _entry(one, steps, **result._asdict())) for one, result in measured]
    if not ranked:
        _save(options, [])
        raise UserError("No layout ran to the end within the memory. The lines above say why.")
    print(*_lines(ranked[: options.measure or _SHOWN]), sep="\n", flush=True)
    notes = [*report.notes(search)][bool(options.measure) and search.machine.device_type != "cpu" :]
    if steps is None:
        notes.append("the time to finish is not known: train.epochs needs the data")
    for note in notes:
        print(*report.labelled("note", note), sep="\n", flush=True)
    if options.rehearse:
        best, entry = ranked[0]
        entry["rehearsed"] = trials.rehearsed(best)
        print("", *trials.rehearsal_lines(best, entry["rehearsed"]), sep="\n")
    _save(options, [entry for _, entry in ranked])


def _fits_when_traced(smallest: Estimate, steps: int | None, options: Options) -> bool:
    """Trace a layout that the estimate rules out. If it fits after all, print and save it."""
    entry = _entry(smallest, steps) | {"rehearsed": trials.rehearsed(smallest)}
    print(*trials.rehearsal_lines(smallest, entry["rehearsed"]), sep="\n")
    peak = entry["rehearsed"]["peak_memory_bytes"] + smallest.memory.parts.margin
    if peak > smallest.setting.shapes.machine.usable:
        return False
    print(f"\nAs traced, {report.layout_words(smallest.setting)} fits.")
    print(f"Add {shlex.join(entry['overrides'])}")
    _save(options, [entry | {"peak_memory_bytes": round(peak)}])
    return True


def _save(options: Options, entries: list[Entry]) -> None:
    if options.json:
        _write(options.json, f"{json.dumps(entries, indent=1)}\n".encode())


def _entry(estimate: Estimate, steps: int | None, **measured: Any) -> Entry:
    setting, memory = estimate.setting, estimate.memory
    config, ranks = setting.shapes.config, setting.shapes.machine.world_size
    predicted = {
        "peak_memory_bytes": round(memory.peak),
        "tokens_per_second": estimate.tokens_per_second,
        "sent_bytes": round(sum(sent_bytes(setting).values())),
    }
    figures = predicted | {key: value for key, value in measured.items() if value is not None}
    speed, tokens = (
        figures["tokens_per_second"],
        config.train.global_batch_size * config.train.seq_length,
    )
    return {
        "overrides": estimate.choice.overrides(config, ranks),
        **figures,
        "mfu": report.mfu(setting, speed),
        "seconds_to_finish": steps and steps * tokens / speed,
        "measured": bool(measured),
        **({"predicted": predicted} if measured else {}),
        "memory_parts": {name: round(size) for name, size in memory.parts._asdict().items()},
        "time_parts": estimate.time._asdict(),
    }


def _lines(ranked: list[tuple[Estimate, Entry]]) -> Iterator[str]:
    best, measured = ranked[0][0], ranked[0][1]["measured"]
    rows = [
        (
            str(number),
            human_bytes(entry["peak_memory_bytes"]),
            f"{entry['tokens_per_second']:,.0f}",
            *[f"{estimate.tokens_per_second:,.0f}"] * measured,
            f"{entry['mfu']:.0%}",
            report.duration(seconds) if (seconds := entry["seconds_to_finish"]) else "?",
            report.layout_words(estimate.setting),
        )
        for number, (estimate, entry) in enumerate(ranked, 1)
    ]
    speeds = ["measured tokens/s", "predicted"] if measured else ["tokens/s"]
    yield ""
    yield from report.table(["", "memory", *speeds, "MFU", "to finish", "layout"], rows)
    yield "\noverrides, to add to the same arguments of train.py"
    for number, (_, entry) in enumerate(ranked, 1):
        yield f"{number}  {shlex.join(entry['overrides'])}"
    yield f"\npredicted memory of 1: {human_bytes(best.memory.peak)} at the fullest rank's peak"
    yield from report.memory_lines(best)
    yield f"predicted time of 1: {report.duration(best.time.total)} a step"
    yield from report.time_lines(best)
