"""Lists where the host may wait for a GPU. Any other host synchronisation raises."""

import fnmatch
import sys
import threading

import torch

from tests.pretend.machine import ROOT, machine

# Patterns of "file:function" for meshmoe's innermost frame. Only the first is inside a step.
ALLOWED = {
    "trainer/parallel/expert/overlap.py:to_host": "NCCL takes split sizes from the host",
    "trainer/engine/step.py:PendingOutcome.wait": "outcomes are read when the loop pauses to log",
    "trainer/metrics/tally.py:StepSums.read": "metrics are read in the same pause",
    "trainer/metrics/parts.py:PendingParts.read": "and so are the times of a model's parts",
    "trainer/engine/evaluate.py:evaluate": "an evaluation's result is read at its end",
    "trainer/engine/generate.py:*": "sampling draws each token on the host",
    "trainer/engine/inference.py:*": "prompts come from the host, and their scores go to it",
    "models/kernels/nf4.py:_table": "the code book is copied once",
    "trainer/parallel/world.py:*": "ranks agree on the job at the start, and meet at the end",
}
# Patterns for any frame: work that is no part of a training step, with all that it calls.
ALLOWED_BELOW = {
    "trainer/engine/build.py:build*": "the first weights come from the host",
    "trainer/run/resume.py:*": "ranks agree on the checkpoint to start from",
    "trainer/run/state.py:*": "a checkpoint's state goes to and from the host",
    "trainer/checkpoint/*": "and so do its tensors",
    "trainer/checks/*": "a kernel's check reads its results and times it",
    "trainer/doctor/*": "and so does a collective's",
    "trainer/verify/*": "verify compares values on the host",
    "trainer/planner/probe/*": "a calibration times the GPU",
}

observers = []  # each is told of every host synchronisation in meshmoe: what, and where
PACKAGE = f"{ROOT}/meshmoe/"  # modules are imported through its symlinks, which stay unresolved
# These only start or wrap their caller's work, so a sync is never attributed to them.
_PASS_THROUGH = f"{PACKAGE}launch/", f"{PACKAGE}trainer/compat"
_listed = set()


class HostSyncError(AssertionError):
    pass


def _frames(frame):
    while frame:
        file, function = frame.f_code.co_filename, frame.f_code.co_qualname
        if file.startswith(PACKAGE) and not file.startswith(_PASS_THROUGH):
            yield f"{file.removeprefix(PACKAGE)}:{function}"
        frame = frame.f_back


def meshmoe_stack():
    """Return meshmoe's frames as "file:function", innermost first.

    On autograd's thread, the frames of the main thread, which called backward, follow.
    """
    stack = list(_frames(sys._getframe()))
    main = threading.main_thread().ident
    if torch._C._current_graph_task_id() != -1 and threading.get_ident() != main:
        stack += _frames(sys._current_frames()[main])
    return stack


def _matches(frames, patterns):
    return any(fnmatch.filter(frames, pattern) for pattern in patterns)


def host_waits(what):
    """Record a host synchronisation, and raise unless it happens in an allowed place."""
    if not (stack := meshmoe_stack()):  # a test or a script reads its own results
        return
    for observer in observers:
        observer(what, stack[0])
    allowed = _matches(stack[:1], ALLOWED) or _matches(stack, ALLOWED_BELOW)
    if machine().list_syncs:
        line = f"host sync: {what} in {stack[0]}{'' if allowed else ' (not allowed)'}\n"
        if line not in _listed:
            _listed.add(line)
            sys.stderr.write(line)
    if not (allowed or machine().any_sync):
        raise HostSyncError(
            f"The host waits for the GPU: {what} in {stack[0]}. "
            "Avoid it, or give its reason in tests/pretend/syncs.py."
        )
