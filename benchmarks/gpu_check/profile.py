"""Profile one step of the benchmark's model: time in each range, and the longest kernels.

python -m benchmarks.gpu_check.profile TRACE [overrides]
"""

import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.rows import Plan
from benchmarks.runs import RunFailed, has_logged, python
from meshmoe.trainer.display import table

_TRACED_STEP, _MAX_KERNELS, _NAME_WIDTH = 5, 25, 100
_ON_THE_GPU = "kernel", "gpu_memcpy", "gpu_memset"


def kernel_lines(events: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a table of the longest kernels in a Chrome trace, and then a summary."""
    kernels = [event for event in events if event.get("cat") in _ON_THE_GPU]
    if not kernels:
        yield f"the trace has {len(events):,} events, and no GPU kernel"
        return
    microseconds: Counter[str] = Counter()
    for kernel in kernels:
        microseconds[kernel["name"]] += kernel["dur"]
    launches, busy = Counter(kernel["name"] for kernel in kernels), microseconds.total()
    rows = [["ms", "share", "launches", "kernel"]]
    for name, time in microseconds.most_common(_MAX_KERNELS):
        figures = f"{time / 1e3:.2f}", f"{time / busy:.1%}", str(launches[name])
        rows.append([*figures, name[:_NAME_WIDTH]])
    yield from table(rows, "rrrl")
    span = max(k["ts"] + k["dur"] for k in kernels) - min(k["ts"] for k in kernels)
    yield f"{len(kernels):,} launches took {busy / 1e3:.1f} ms of a step of {span / 1e3:.1f} ms"


def main() -> int:
    trace, *overrides = sys.argv[1:]
    run, last = Plan(overrides).row("bench").sides[0].overrides, _TRACED_STEP + 1
    traced = f"profile.step_start={_TRACED_STEP}", f"train.steps={last}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            command = "train.py", *run, *traced, f"run_dir={folder}"
            print(python(*command, done=lambda: has_logged(folder, last)))
        except RunFailed as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        shutil.copyfile(next(Path(folder, "profile").iterdir()), trace)
    print(*kernel_lines(json.loads(Path(trace).read_bytes())["traceEvents"]), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
