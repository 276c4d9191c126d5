"""Compares this trainer's throughput with its peers', in alternating runs.

python -m benchmarks.throughput [--rows A,B] [--rounds N] [--pair] [--text FILE] [--json FILE]
[overrides]

On a GPU the shapes are larger.
"""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.machine import Machine
from benchmarks.rows import NAMES, Plan, Row, Side, make_job
from benchmarks.runs import RunFailed, run_module, run_ours
from meshmoe.models.flops import flops_per_token, moe_layer_flops
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.errors import UserError, listed


def _step_tokens(job: Job) -> int:
    return job.config.train.global_batch_size * job.config.train.seq_length


def _run(side: Side, machine: Machine) -> report.Run:
    job = make_job(side.overrides)
    if side.peer is None:
        logged = run_ours(list(side.overrides), job.steps)
    else:
        flags = ["--our-allocator"] if side.our_allocator else []
        logged = run_module("benchmarks.peer", side.peer, *flags, *side.overrides)
    devices = 1 if job.device_type == "cpu" else job.layout.world_size  # CPU ranks share the cores
    flops = flops_per_token(job.config.model, job.config.train.seq_length)
    peak_speed = devices * machine.peaks[job.precision] / flops
    return report.summarise(logged, _step_tokens(job), peak_speed)


def measure(row: Row, rounds: int, machine: Machine) -> report.Results:
    """Run a row's sides in turn. A side that fails is not tried again, and the others go on."""
    results: dict[str, list[report.Run] | str] = {
        side.name: f"not run: {side.obstacle}" if side.obstacle else [] for side in row.sides
    }
    for _ in range(rounds):
        for side in row.sides:
            if isinstance(runs := results[side.name], list):
                try:
                    runs.append(_run(side, machine))
                except (RunFailed, UserError) as error:
                    results[side.name] = f"failed: {error}"
    return results


def _heading(row: Row) -> str:
    heading = f"\n[{row.name}] {row.title}"
    try:
        job = make_job(row.sides[0].overrides)
    except UserError:  # each side's line says why
        return heading
    model, train = job.config.model, job.config.train
    length = "" if row.name == "layer" else f"{model.num_layers} layers, {job.steps} steps of "
    return (
        f"{heading}: {job.precision}, hidden {model.hidden_size}, top-{model.moe.top_k} of "
        f"{model.moe.num_experts} experts {model.expert_width} wide, "
        f"{length}{train.global_batch_size} x {train.seq_length} tokens"
    )


def _preamble(plan: Plan, machine: Machine, args: argparse.Namespace) -> Iterator[str]:
    yield f"{machine.name}, {machine.threads} threads"
    yield ", ".join(f"{package} {number}" for package, number in machine.versions.items())
    peaks = (f"{report.flop_rate(peak)} in {kind}" for kind, peak in machine.peaks.items())
    yield f"Measured matmul peak: {listed(peaks)}. 'of peak' is the model's FLOP/s over that."
    yield (
        f"Rounds: {args.rounds}. A run's tokens/s is the median after the first third of its "
        "steps, and a side's figures are the medians of its runs."
    )
    if plan.device_type != "cpu":
        return
    if plan.precision == "fp32":
        cause = "As asked" if machine.native_bf16 else "This CPU has no native bf16"
        yield f"{cause}: every row is in fp32 on both sides, and held to the fp32 row's speed."
    if args.overrides or machine.threads != 2:
        yield "The targets were set for 2 cores and no overrides, which this is not."


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _training_row(
    row: Row, rounds: int, machine: Machine, measured: dict[str, report.Results]
) -> dict[str, Any]:
    if row.same_as in measured:
        results = measured[row.same_as]
        _show([f"The same runs as [{row.same_as}], so measured once."])
    else:
        results = measured[row.name] = measure(row, rounds, machine)
        _show(report.training_lines(row, results))
    _show(report.verdict_lines(row, results))
    sides = {
        name: runs if isinstance(runs, str) else [asdict(run) for run in runs]
        for name, runs in results.items()
    }
    ratios, targets = report.ratios(row, results), report.verdicts(row, results)
    return {"sides": sides, "ratios": ratios, "targets": targets}


def _layer_row(row: Row, rounds: int, machine: Machine) -> dict[str, Any]:
    overrides = row.sides[0].overrides
    job = make_job(overrides)
    try:
        sides = run_module("benchmarks.layer", str(rounds), *overrides)
    except RunFailed as error:
        sides = {"every side": f"failed: {error}"}
    flops = moe_layer_flops(job.config.model) * _step_tokens(job)
    _show(report.layer_lines(sides, flops, machine.peaks[job.precision]))
    return {"sides": sides, "flops": flops}


def benchmark(args: argparse.Namespace) -> bool:
    """Measure and print each row. Return whether no run failed: a missed target is no failure."""
    data = ["data=text", f"data.path={args.text.resolve()}"] if args.text else []
    plan = Plan([*data, *args.overrides])
    rows = [plan.row(name) for name in NAMES if name in args.rows]
    if args.pair:
        rows = [row.pair() for row in rows]
    precisions = sorted({"fp32" if row.name == "fp32" else plan.precision for row in rows})
    # All work is done in children: on Linux a process's peak memory starts at its parent's.
    machine = Machine(**run_module("benchmarks.machine", plan.device_type, *precisions))
    _show(_preamble(plan, machine, args))
    measured: dict[str, report.Results] = {}
    records: dict[str, Any] = {}
    for row in rows:
        _show([_heading(row)])
        if row.name == "layer":
            record = _layer_row(row, args.rounds, machine)
        else:
            record = _training_row(row, args.rounds, machine, measured)
        records[row.name] = {"overrides": {s.name: s.overrides for s in row.sides}, **record}
        if args.json:
            everything = {"machine": asdict(machine), "rows": records}
            args.json.write_text(json.dumps(everything, indent=1) + "\n")
    sides = (side for record in records.values() for side in record["sides"].values())
    return not any(isinstance(side, str) and side.startswith("failed") for side in sides)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for train.py, for every side; rows derive from the result")
    add("--rows", type=lambda text: text.split(","), default=NAMES, help=f"of {','.join(NAMES)}")
    add("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    add("--pair", action="store_true", help="in training rows, only the defaults and one peer")
    add("--text", type=Path, help="a text file to train on (default: data=stdlib)")
    add("--json", type=Path, help="also write every figure to this file, after each row")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.rows if name not in NAMES]:
        parser.error(f"--rows has no {listed(map(repr, unknown))}. Choose from {listed(NAMES)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} is not a file in a folder that exists")
    return args


def main() -> int:
    args = _arguments()
    try:
        return 0 if benchmark(args) else 1
    except (RunFailed, UserError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
