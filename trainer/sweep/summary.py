"""The summary that ends a sweep: a table of the jobs by loss, and what to run next."""

import math
import shlex
from collections.abc import Sequence

from meshmoe.trainer.display import table
from meshmoe.trainer.stores import Location, common_folder
from meshmoe.trainer.sweep.jobs import Trial

_MAX_ERROR_LENGTH = 100


def summary_lines(trials: Sequence[Trial], folder: Location, *, detached: bool) -> list[str]:
    """Return the summary, which is empty if no job has started.

    `detached` says that the command has submitted its jobs without waiting for them.
    """
    states = {trial.state for trial in trials}
    if states <= {"not started"}:
        return []
    lines = []
    if states & {"finished", "failed", "stopped"}:
        lines += ["", *_results_table(trials)]

    job_folders = [trial.folder for trial in trials if trial.job]
    if any(folder not in (job_folder, job_folder.parent) for job_folder in job_folders):
        # run_dir itself is swept, so the advice below, which names one run_dir, does not apply.
        return [*lines, "", f"folder   {common_folder(job_folders)}"]
    lines += ["", f"folder   {folder}"]
    quoted = shlex.quote(str(folder))
    if "queued" in states:
        wait = " hydra.launcher.wait=true" if detached else ""
        lines.append(f"results  the same command with run_dir={quoted}{wait} shows them")
    elif states != {"finished"}:
        lines.append(f"resume   the same command with run_dir={quoted} runs what is left")
    if "finished" in states:
        lines.append(f"curves   meshmoe report {quoted} --out report.html")
    return lines


def _results_table(trials: Sequence[Trial]) -> list[str]:
    ranked = sorted(trials, key=lambda trial: math.inf if trial.loss is None else trial.loss)
    return table([("job", "final loss", "tokens/s", ""), *map(_row, ranked)], "lrrl")


def _row(trial: Trial) -> tuple[str, str, str, str]:
    if trial.state != "finished":
        remark = f"FAILED: {_one_line(trial.error)}" if trial.error else trial.state
        return trial.name, "", "", remark
    speed = "" if trial.tokens_per_second is None else f"{trial.tokens_per_second:,.0f}"
    return trial.name, f"{trial.loss:.4f}", speed, "" if trial.is_eval_loss else "(training loss)"


def _one_line(error: str) -> str:
    """Shorten an error to its first line, followed by the exception if it has a traceback."""
    lines = error.splitlines() or [""]
    text = lines[0]
    if any(line.startswith("Traceback") for line in lines):
        raised = [line for line in lines[2:] if not line.startswith((" ", "srun:", "slurmstepd"))]
        if raised:
            text += f" {raised[0]}"
    return text[:_MAX_ERROR_LENGTH]
