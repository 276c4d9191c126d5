"""`meshmoe report`: plot runs on one HTML page that works offline."""

import logging
from collections.abc import Sequence
from pathlib import Path

from meshmoe.trainer.arguments import Parser, path_or_url
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file, writing_to
from meshmoe.trainer.stores import absolute

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
    parser = Parser(prog="meshmoe report", description="Plot runs on one page that works offline.")
    add = parser.add_argument
    add("runs", nargs="+", type=path_or_url, metavar="RUN_DIR", help="a run's or a sweep's folder")
    add("--out", type=path_or_url, default="report.html", metavar="FILE.html", help="(%(default)s)")
    args = parser.parse_intermixed_args(list(argv))
    out = absolute(args.out, "--out")
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out: {out} cannot be the report. Give a file that ends in .html.")

    from meshmoe.trainer.report.page import render
    from meshmoe.trainer.report.runs import find_runs, read_runs

    folders, empty = find_runs(args.runs)
    for path in empty:
        logger.warning("%s holds no run that has started", path)
    runs = read_runs(folders)
    for run in runs:
        for warning in run.warnings:
            logger.warning("%s: %s", run.name, warning)
    page = render(runs).encode(errors="replace")
    with writing_to(out.parent):
        if isinstance(out, Path):
            out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, page)
    noun = "runs" if len(runs) > 1 else "run"
    print(f"Wrote {len(runs)} {noun} to {out} ({len(page) / 1e6:.1f} MB)")
    return 0
