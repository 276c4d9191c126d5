"""Detects a hang, and finds the rank that caused it.

A collective's timeout names only the rank that waited, and NCCL's aborts the process. So each rank
has a thread that watches its main thread. The first rank to time out calls the roll through the
store, and every rank answers with its stack and the number of collectives that it has begun in
each group. The ranks that are behind have hung. The sends and receives of a pipeline or of ring
attention are not counted, so there the stack decides. While any rank is in disk I/O, no rank
times out.
"""

import contextlib
import json
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from types import FrameType, TracebackType
from typing import Any, NamedTuple, Self

from meshmoe.launch.rank import Failure, Rank
from meshmoe.launch.stop import exit_within

logger = logging.getLogger(__name__)

# A collective's timeout must be this much longer than the watchdog's, or it would fire first.
SECONDS_TO_REPORT = 20.0

_ROLL_CALL_SECONDS, _POLL_SECONDS = 4.0, 0.5
_MAX_RANKS_NAMED, _MAX_STACKS, _MAX_FRAMES = 8, 2, 14
_progress = _steps = 0


def note_progress() -> None:
    """Tell the watchdog that this rank is working.

    Call it in a loop that may run long, where the thread could be seen at the same line each time.
    """
    global _progress
    _progress += 1


def note_step() -> None:
    """Tell the watchdog that a step has finished, which shows that no rank is holding others up."""
    global _steps
    _steps += 1
    note_progress()


class _DiskWaits(contextlib.ContextDecorator):
    """Marks a call to the file system. A slow disk is no hang, for this rank or for its peers."""

    def __init__(self) -> None:
        self.under_way: list[None] = []  # a counter: `append` and `pop` are atomic, and `+=` is not

    def __enter__(self) -> None:
        self.under_way.append(None)

    def __exit__(self, *error: object) -> None:
        self.under_way.pop()


waiting_for_disk = _DiskWaits()


def activity() -> object:
    """Return a value that changes whenever this rank makes progress."""
    return _progress, _position()


def _frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def _autograd_frames() -> list[FrameType]:
    """Return the frames of other threads that run a backward pass.

    On a GPU, autograd has threads that Python did not start. An overlapped pass has one of ours.
    """
    names = {one.ident: one.name for one in threading.enumerate()}
    frames = []
    for ident, frame in sys._current_frames().items():
        name = names.get(ident, "Dummy-")
        is_idle = frame.f_code.co_name == "_worker" or frame.f_globals is vars(threading)
        if name.startswith("Dummy-") or (name.startswith("backward") and not is_idle):
            frames.append(frame)
    return frames


def _working_frames() -> list[FrameType]:
    """Return the main thread's frame, and then autograd's if that is running Python code."""
    return [*filter(None, [_frame(threading.main_thread())]), *_autograd_frames()]


def _position() -> list[tuple[object, int]]:
    """Return where the working threads are. It holds no frame, which would keep tensors alive."""
    stacks = map(traceback.walk_stack, _working_frames())
    return [(frame.f_code, frame.f_lasti) for stack in stacks for frame, _ in stack]


def _is_waiting_for_peers() -> bool:
    frames = _working_frames()
    if not frames:
        return False
    module = frames[-1].f_globals.get("__name__", "")
    in_send_or_receive = frames[-1].f_code.co_name == "wait" and module != "threading"
    return in_send_or_receive or module.startswith("torch.distributed")


def _stacks() -> str:
    """Format the stacks of the main thread, autograd's, and any busy checkpoint or data thread."""
    lines = traceback.format_stack(_frame(threading.main_thread()), _MAX_FRAMES)
    for autograd in _autograd_frames():
        lines += "and its autograd thread:\n", *traceback.format_stack(autograd, _MAX_FRAMES)
    for thread in threading.enumerate():
        frame = _frame(thread) if thread.name.startswith(("checkpoint", "prefetch")) else None
        if frame is not None and frame.f_code.co_name != "_worker":  # where an idle pool waits
            lines += f"and its {thread.name} thread:\n", *traceback.format_stack(frame, 6)
    return "".join(lines).rstrip()


class RankStatus(NamedTuple):
    """A rank's answer to the roll call."""

    stack: str
    collectives: dict[str, int]  # how many it has begun, by process group
    busy: bool = False  # it has made progress lately
    waiting: bool = False  # it is inside a call that waits for other ranks


def find_hung_ranks(statuses: Mapping[int, RankStatus]) -> list[int]:
    """Return the ranks that others wait for, leaving out those that are waiting in their turn."""
    by_group: dict[str, dict[int, int]] = {}
    for rank, status in statuses.items():
        for group, count in status.collectives.items():
            by_group.setdefault(group, {})[rank] = count
    behind, ahead = set(), set()
    for counts in by_group.values():
        fewest, most = min(counts.values()), max(counts.values())
        behind |= {rank for rank, count in counts.items() if count < most}
        ahead |= {rank for rank, count in counts.items() if count > fewest}
    # A rank that is behind in one group and ahead in another is blocked in the second.
    suspects = (behind - ahead) or behind
    not_waiting = {rank for rank, status in statuses.items() if not status.waiting}
    if len(not_waiting) == len(statuses):  # as on GPUs, where collectives do not block the host
        return sorted(suspects)
    return sorted((suspects & not_waiting) or (not_waiting - ahead) or suspects)


def describe_hang(statuses: Mapping[int, RankStatus], world_size: int, seconds: float) -> Failure:
    """Turn the answers to a roll call into a failure that names ranks and shows their stacks."""
    limit = f"for {seconds:g} s (parallel.timeout_seconds)"
    if missing := [rank for rank in range(world_size) if rank not in statuses]:
        cause = "is stopped, is stuck outside Python, or has lost its node"
        message = f"{_name_ranks(missing)} hung {limit}, and cannot answer: it {cause}."
        return Failure(message, unresponsive=tuple(missing[:_MAX_STACKS]))
    hung = find_hung_ranks(statuses) if world_size > 1 else [0]
    if not hung:
        message = f"All ranks hung {limit}, at the same collective."
    elif all(statuses[rank].busy for rank in hung):
        message = (
            f"{_name_ranks(hung)} kept the others waiting {limit}, but is making progress. "
            "Raise that timeout."
        )
    else:
        message = f"{_name_ranks(hung)} hung {limit}."
    shown = hung[:_MAX_STACKS] or [0]
    stacks = [f"Stack of rank {rank}:\n{statuses[rank].stack}" for rank in shown]
    return Failure("\n".join([message, *stacks]))


def _name_ranks(ranks: list[int]) -> str:
    noun = "rank" if len(ranks) == 1 else "ranks"
    text = f"{noun} {', '.join(map(str, ranks[:_MAX_RANKS_NAMED]))}"
    if len(ranks) > _MAX_RANKS_NAMED:
        text += f" and {len(ranks) - _MAX_RANKS_NAMED} more"
    return text


class _Sample(NamedTuple):
    """All that the watchdog looks at in one tick. If it does not change, the rank is stuck."""

    steps: int
    progress: int
    disk_heartbeat: int
    position: list[tuple[object, int]]


class Watchdog:
    """A context manager that aborts the run if this rank is stuck for `seconds`.

    `connect` returns a new client of the ranks' store, whose keys belong to this attempt.
    `collectives` returns how many collectives this rank has begun, by process group.
    """

    def __init__(
        self,
        rank: Rank,
        seconds: float,
        connect: Callable[[], Any],
        collectives: Callable[[], dict[str, int]],
    ) -> None:
        self._rank, self._seconds = rank, seconds
        self._connect, self._collectives = connect, collectives
        self._finished, self._hang_suspected = threading.Event(), threading.Event()
        self._since_progress = 0.0
        self._disk_heartbeat = 0  # a counter in the store, which rises while any rank is in I/O

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._finished.set()

    def _watch(self) -> None:
        # Count ticks instead of reading a clock, so that a suspended job has not hung on waking.
        tick, responder = min(1.0, self._seconds / 20), None
        now = _Sample(-1, -1, 0, _position())
        since_step = stuck = on_disk = 0.0
        while not self._finished.wait(tick):
            before, now = now, _Sample(_steps, _progress, self._disk_heartbeat, _position())
            since_step = since_step + tick if now.steps == before.steps else 0.0
            progressed = now.progress != before.progress
            self._since_progress = 0.0 if progressed else self._since_progress + tick
            stuck = stuck + tick if now == before else 0.0
            if waiting_for_disk.under_way:
                stuck = 0.0
                on_disk = 0.0 if progressed else on_disk + tick
            if on_disk >= self._seconds:
                on_disk = 0.0
                self._warn_of_slow_disk()
            if since_step < self._seconds / 4 or self._rank.world_size == 1:
                self._hang_suspected.clear()  # a run that advances never polls the store
            elif responder is None or not responder.is_alive():
                self._hang_suspected.set()
                responder = _in_a_thread(self._answer_roll_call)
            if stuck >= self._seconds:
                self._abort()
                return

    def _warn_of_slow_disk(self) -> None:
        with contextlib.suppress(OSError):
            logger.warning(
                "rank %d has waited %.0f s for storage, and goes on waiting.",
                self._rank.index,
                self._since_progress,
            )

    def _status(self) -> RankStatus:
        busy = self._since_progress < self._seconds / 2
        return RankStatus(_stacks(), self._collectives(), busy, _is_waiting_for_peers())

    def _answer_roll_call(self) -> None:
        """While a hang is suspected, exchange the disk heartbeat, and answer if a rank calls."""
        store = self._connect()
        pause = min(_POLL_SECONDS, self._seconds / 10)
        while self._hang_suspected.is_set() and not self._finished.wait(pause):
            self._disk_heartbeat = store.add("hang/disk", len(waiting_for_disk.under_way))
            if store.check(["hang/callers"]):
                store.set(f"hang/{self._rank.index}", json.dumps(self._status()))
                return

    def _call_roll(self) -> tuple[int | None, dict[int, RankStatus]]:
        """Return this rank's place among the callers, and the answers if it was the first.

        The place counts from 1, and is None if the store did not respond.
        """
        world_size = self._rank.world_size
        place: int | None = None
        statuses = {self._rank.index: self._status()}
        deadline = time.monotonic() + _ROLL_CALL_SECONDS + world_size / 500

        def call() -> None:
            nonlocal place
            store = self._connect()
            place = store.add("hang/callers", 1)
            while place == 1 and len(statuses) < world_size and time.monotonic() < deadline:
                for other in set(range(world_size)) - statuses.keys():
                    if store.check([f"hang/{other}"]):
                        statuses[other] = RankStatus(*json.loads(store.get(f"hang/{other}")))
                time.sleep(_POLL_SECONDS / 5)

        if world_size > 1:  # in a thread, because the store may be what hangs
            _in_a_thread(call).join(deadline - time.monotonic())
        return place, dict(statuses)

    def _abort(self) -> None:
        """End the run with the best account of the hang that this rank can give."""
        rank = self._rank
        place, statuses = self._call_roll()
        waited = f"rank {rank.index} waited {self._seconds:g} s (parallel.timeout_seconds)"
        if place == 1 or rank.world_size == 1:
            failure = describe_hang(statuses, rank.world_size, self._seconds)
        elif place is None:
            message = f"{waited}, and rank 0 or its node, which hosts the store, hung."
            failure = Failure(message, unresponsive=(0,))
        else:
            self._finished.wait(SECONDS_TO_REPORT / 2)  # for the first caller to end the run
            failure = Failure(f"{waited}, and another rank hung.")
        if place == 1 or not self._finished.is_set():
            # Stop polling: torch prints a C++ stack if rank 0 takes the store away in mid-request.
            self._hang_suspected.clear()
            exit_within(SECONDS_TO_REPORT, 1)
            rank.abort(failure)


def _in_a_thread(work: Callable[[], None]) -> threading.Thread:
    def quietly() -> None:
        with contextlib.suppress(RuntimeError, OSError):  # the store has gone
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread
