"""Runs `torch.profiler` over some steps, and breaks their time down by named range.

The model and the trainer mark the ranges in `RANGES` with `record_function`.
"""

import json
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function

from meshmoe.models.layers.linear import is_column_parallel
from meshmoe.trainer import compat
from meshmoe.trainer.config.operations import ProfileConfig
from meshmoe.trainer.display import table
from meshmoe.trainer.files import replace_file, writing_to
from meshmoe.trainer.parallel.expert.overlap import OTHER_PASS
from meshmoe.trainer.stores import Location

STEP = "step"
RANGES = (
    "vision",
    "attention",
    "router",
    "dispatch",
    "experts",
    "combine",
    "feed_forward",
    "head",
    "optimizer",
)
_BACKWARD = "autograd::engine::evaluate_function"


def time_by_range(events: Iterable[Any], on_device: bool) -> dict[str, float]:
    """Return each range's fraction of the steps' host time, or of their kernel time.

    An event belongs to the innermost range around it. A node of the backward pass belongs to the
    range in which the forward pass created it.
    """
    created_in: dict[tuple[int, int], str] = {}  # by an autograd node's thread and sequence number
    labels: dict[int, str | None] = {}
    totals: Counter[str] = Counter()
    on_host = (event for event in events if event.device_type == torch.autograd.DeviceType.CPU)
    for event in sorted(on_host, key=lambda e: (e.time_range.start, -e.time_range.end)):
        label = labels.get(id(event.cpu_parent))
        if event.name.startswith(_BACKWARD):
            label = created_in.get((event.fwd_thread, event.sequence_nr), "other")
        elif event.name == OTHER_PASS:
            label = None
        elif event.name == STEP:
            label = "other"
        elif label is not None and event.name in RANGES:
            label = event.name
        elif label is not None and event.name.startswith("FSDP::"):
            label = "fsdp"
        labels[id(event)] = label
        if label is None:  # between steps, or on a communication thread
            continue
        if event.sequence_nr >= 0 and not event.fwd_thread:
            created_in[event.thread, event.sequence_nr] = label
        totals[label] += event.self_device_time_total if on_device else event.self_cpu_time_total
    order = (*RANGES, "fsdp", "other")
    return {name: totals[name] / totals.total() for name in order if totals[name]}


def _add_module_ranges(stages: Iterable[nn.Module]) -> list[Any]:
    """Wrap every module's forward in a profiler range, and return the hooks' handles."""
    handles: list[Any] = []
    open_ranges: dict[int, list[Any]] = defaultdict(list)  # by thread

    def leave(*_: object) -> None:
        open_ranges[threading.get_ident()].pop().__exit__(None, None, None)

    for name, module in (pair for stage in stages for pair in stage.named_modules()):
        if is_column_parallel(module):  # a hook would split the fused GEMM that it is part of
            continue

        def enter(*_: object, name: str = name or "model") -> None:
            opened = record_function(f"module {name}").__enter__()
            open_ranges[threading.get_ident()].append(opened)

        handles.append(module.register_forward_pre_hook(enter, prepend=True))
        handles.append(module.register_forward_hook(leave, always_call=True))
    return handles


class Profiler:
    """Traces the steps that `config` names, and writes this rank's Chrome trace to `trace`."""

    def __init__(
        self,
        config: ProfileConfig,
        stages: Sequence[nn.Module],
        device: torch.device,
        trace: Location,
        overlaps: bool,
    ) -> None:
        """If the run `overlaps` micro-batches, its backward passes have another thread."""
        self._overlaps = overlaps
        self._config, self._stages, self._trace = config, stages, trace
        self._on_device = device.type != "cpu"
        self._activities = [ProfilerActivity.CPU] if config.with_cpu else []
        if self._on_device:
            self._activities.append(getattr(ProfilerActivity, device.type.upper()))
        self._running: torch.profiler.profile | None = None
        self._hooks: list[Any] = []

    def after(self, step: int) -> str | None:
        """Start or stop tracing, and return the report when the trace is complete.

        Call it after each step, and once before the first with the step that the run starts after.
        """
        config = self._config
        if step + 1 in config.steps and self._running is None:
            self._hooks = _add_module_ranges(self._stages) if config.level == 2 else []
            self._running = torch.profiler.profile(
                activities=self._activities,
                with_stack=config.with_stack,
                profile_memory=config.with_memory,
                record_shapes=config.record_shapes,
                experimental_config=compat.profiling_all_threads() if self._overlaps else None,
            )
            self._running.start()
        elif step + 1 not in config.steps and self._running is not None:
            return self._report(self._running)
        return None

    def close(self) -> None:
        if self._running is not None:
            self._running.stop()
            self._running = None
        for hook in self._hooks:
            hook.remove()

    def _export(self, profile: torch.profiler.profile, path: Path) -> None:
        profile.export_chrome_trace(str(path))
        if self._config.level == 0:  # torch cannot record ranges without operators
            trace = json.loads(path.read_bytes())
            hidden = ("cpu_op", "fwdbwd")
            trace["traceEvents"] = [e for e in trace["traceEvents"] if e.get("cat") not in hidden]
            path.write_text(json.dumps(trace), encoding="utf-8")

    def _report(self, profile: torch.profiler.profile) -> str:
        self.close()
        if isinstance(self._trace, Path):
            self._trace.parent.mkdir(parents=True, exist_ok=True)
            self._export(profile, self._trace)
        else:
            with tempfile.TemporaryDirectory() as folder, writing_to(self._trace):
                self._export(profile, local := Path(folder, self._trace.name))
                replace_file(self._trace, local.read_bytes())
        lines = [f"profile  a trace for each rank is in {self._trace.parent}"]
        if self._config.with_cpu:
            clock = "kernel time" if self._on_device else "time"
            lines.append(f"{'':<9}rank 0's {clock} by range, forward and backward:")
            fractions = time_by_range(profile.events(), self._on_device)
            rows = [(name, f"{fraction:.1%}") for name, fraction in fractions.items()]
            if rows:
                lines += (f"{'':<11}{line}" for line in table(rows, "lr"))
        return "\n".join(lines)
