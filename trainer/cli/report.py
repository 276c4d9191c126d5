"""`meshmoe report`"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from meshmoe.trainer.cli.arguments import Parser, local
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import replace_file, writing_to


def main(argv: Sequence[str]) -> int:
    parser = Parser(prog="meshmoe report", description="Draw runs on one page that works offline.")
    parser.add_argument(
        "runs", nargs="+", type=local, metavar="RUN_DIR", help="a run's folder, or a sweep's"
    )
    parser.add_argument(
        "--out", type=local, default="report.html", metavar="FILE.html", help="(%(default)s)"
    )
    args = parser.parse_intermixed_args(list(argv))
    out = Path(os.path.expanduser(args.out)).absolute()  # noqa: PTH111
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out: {out} is no name for a page. Give a file that ends in .html.")
    from meshmoe.trainer.report.page import render
    from meshmoe.trainer.report.runs import find_runs, read_runs

    folders, empty = find_runs(args.runs)
    for path in empty:
        print(f"warning: {path} holds no run that has started", file=sys.stderr)
    runs = read_runs(folders)
    for run in runs:
        for warning in run.warnings:
            print(f"warning: {run.name}: {warning}", file=sys.stderr)
    page = render(runs).encode(errors="replace")
    with writing_to(out.parent):
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, page)
    print(f"Wrote {len(runs)} run{'s' * (len(runs) > 1)} to {out} ({len(page) / 1e6:.1f} MB)")
    return 0
