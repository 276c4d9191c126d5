"""Notices that a rank has stood still for too long, and finds out who is to blame.

A collective's own timeout names only the rank that waited, and NCCL's aborts the process. So each
rank watches its main thread. The first to lose patience calls the roll through the store. All
answer with their stacks and how many collectives they have begun, and those behind have hung.
The sends and receives of a pipeline or a ring are not counted, so there the stack decides.
While any rank is in disk I/O, no rank times out.
"""

import contextlib
import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from types import FrameType, TracebackType
from typing import Any, NamedTuple, Self

from meshmoe.launch.rank import Failure, Rank
from meshmoe.launch.stop import leave_within

# The collectives' own timeouts must be this much longer, or they would speak first.
SECONDS_TO_REPORT = 20.0

_SECONDS_TO_ANSWER, _POLL_SECONDS = 4.0, 0.5
_MOST_SHOWN, _MOST_FRAMES = 2, 14
_progress = _steps = 0


def note_progress() -> None:
    """Call it in a loop that may run long. A thread always seen in one place may be busy."""
    global _progress
    _progress += 1


def note_step() -> None:
    """Progress that all ranks have shared, so none is waiting for another."""
    global _steps
    _steps += 1
    note_progress()


class _DiskWaits(contextlib.ContextDecorator):
    """Marks a call to the file system. A slow disk is no hang, for this rank or for its peers."""

    def __init__(self) -> None:
        self.under_way: list[None] = []  # appending and popping are atomic

    def __enter__(self) -> None:
        self.under_way.append(None)

    def __exit__(self, *error: object) -> None:
        self.under_way.pop()


waiting_for_disk = _DiskWaits()


class Answer(NamedTuple):
    stack: str
    collectives: dict[str, int]  # begun, by group
    busy: bool = False
    waiting: bool = False  # seen inside a call that waits for other ranks


def _frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def _autograd_frames() -> list[FrameType]:
    """On a GPU, the backward pass runs in a thread of torch's own while the main thread waits."""
    ours = {one.ident for one in threading.enumerate() if not one.name.startswith("Dummy-")}
    return [frame for ident, frame in sys._current_frames().items() if ident not in ours]


def _working_frames() -> list[FrameType]:
    """The main thread's, and then autograd's if that is running Python."""
    return [*filter(None, [_frame(threading.main_thread())]), *_autograd_frames()]


def _position() -> list[tuple[object, int]]:
    """Holds no frame, which would keep its tensors alive."""
    stacks = map(traceback.walk_stack, _working_frames())
    return [(frame.f_code, frame.f_lasti) for stack in stacks for frame, _ in stack]


def activity() -> object:
    """Return a value that stays equal only while this rank stands still."""
    return _progress, _position()


def _is_waiting() -> bool:
    if not (frames := _working_frames()):
        return False
    frame = frames[-1]
    module = frame.f_globals.get("__name__", "")
    on_a_transfer = frame.f_code.co_name == "wait" and module != "threading"
    return on_a_transfer or module.startswith("torch.distributed")


def _stacks() -> str:
    lines = traceback.format_stack(_frame(threading.main_thread()), _MOST_FRAMES)
    for autograd in _autograd_frames():
        lines += "and its autograd thread:\n", *traceback.format_stack(autograd, _MOST_FRAMES)
    for thread in threading.enumerate():
        frame = _frame(thread) if thread.name.startswith(("checkpoint", "prefetch")) else None
        if frame is not None and frame.f_code.co_name != "_worker":  # or it is idle
            lines += f"and its {thread.name} thread:\n", *traceback.format_stack(frame, 6)
    return "".join(lines).rstrip()


def laggards(answers: Mapping[int, Answer]) -> list[int]:
    """The ranks that others wait for, without those that wait in their turn."""
    by_group: dict[str, dict[int, int]] = {}
    for rank, answer in answers.items():
        for group, count in answer.collectives.items():
            by_group.setdefault(group, {})[rank] = count
    behind, ahead = set(), set()
    for counts in by_group.values():
        least, most = min(counts.values()), max(counts.values())
        behind |= {rank for rank, count in counts.items() if count < most}
        ahead |= {rank for rank, count in counts.items() if count > least}
    elsewhere = {rank for rank, answer in answers.items() if not answer.waiting}
    suspects = behind - ahead or behind
    if len(elsewhere) == len(answers):  # as on GPUs, where the host waits in no such call
        return sorted(suspects)
    return sorted(suspects & elsewhere or elsewhere - ahead or suspects)


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def verdict(answers: Mapping[int, Answer], world_size: int, seconds: float) -> Failure:
    limit = f"for {seconds:g} s (parallel.timeout_seconds)"
    if silent := [rank for rank in range(world_size) if rank not in answers]:
        cause = "is stopped, is stuck outside Python, or has lost its node"
        message = f"{_ranks(silent)} hung {limit}, and cannot answer: it {cause}."
        return Failure(message, silent=tuple(silent[:_MOST_SHOWN]))
    hung = laggards(answers) if world_size > 1 else [0]
    message = f"{_ranks(hung)} hung {limit}."
    if hung and all(answers[rank].busy for rank in hung):
        message = f"{_ranks(hung)} kept the others waiting {limit}, but is at work. Raise that."
    if not hung:
        message = f"All ranks hung {limit}, at the same collective."
    stacks = (f"Stack of rank {r}:\n{answers[r].stack}" for r in hung[:_MOST_SHOWN] or [0])
    return Failure("\n".join([message, *stacks]))


class Watchdog:
    def __init__(
        self,
        rank: Rank,
        seconds: float,
        connect: Callable[[], Any],
        collectives: Callable[[], dict[str, int]],
    ) -> None:
        """`connect` returns a new client of the ranks' store, with keys of this attempt's own."""
        self._rank, self._seconds = rank, seconds
        self._connect, self._collectives = connect, collectives
        self._over, self._suspicious = threading.Event(), threading.Event()
        self._idle = 0.0
        self._disk_heartbeat = 0  # in the store. It rises while any rank is in disk I/O.

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._over.set()

    def _watch(self) -> None:
        """It counts its own ticks, so time in which the whole job was suspended is not counted."""
        tick, answerer = min(1.0, self._seconds / 20), None
        now, no_step, still, on_disk = (-1, -1, 0, _position()), 0.0, 0.0, 0.0
        while not self._over.wait(tick):
            before, now = now, (_steps, _progress, self._disk_heartbeat, _position())
            no_step = no_step + tick if now[0] == before[0] else 0.0
            self._idle = self._idle + tick if now[1] == before[1] else 0.0
            still = still + tick if now == before else 0.0
            if waiting_for_disk.under_way:
                still, on_disk = 0.0, on_disk + tick if self._idle else 0.0
            if on_disk >= self._seconds:
                on_disk = 0.0
                slow = f"rank {self._rank.index} has waited {self._idle:.0f} s for the disk"
                with contextlib.suppress(OSError):
                    print(f"warning: {slow}, and goes on waiting.", file=sys.stderr, flush=True)
            if no_step < self._seconds / 4 or self._rank.world_size == 1:
                self._suspicious.clear()  # so a run that advances never calls on the store
            elif answerer is None or not answerer.is_alive():
                self._suspicious.set()
                answerer = _in_a_thread(self._answer_when_called)
            if still >= self._seconds:
                self._give_up()
                return

    def _own_answer(self) -> Answer:
        busy = self._idle < self._seconds / 2
        return Answer(_stacks(), self._collectives(), busy, _is_waiting())

    def _answer_when_called(self) -> None:
        store = self._connect()
        pause = min(_POLL_SECONDS, self._seconds / 10)
        while self._suspicious.is_set() and not self._over.wait(pause):
            self._disk_heartbeat = store.add("hang/disk", len(waiting_for_disk.under_way))
            if store.check(["hang/callers"]):
                store.set(f"hang/{self._rank.index}", json.dumps(self._own_answer()))
                return

    def _give_up(self) -> None:
        rank = self._rank
        answers, callers = {rank.index: self._own_answer()}, []

        def call_the_roll() -> None:
            store = self._connect()
            callers.append(store.add("hang/callers", 1))
            while callers == [1] and len(answers) < rank.world_size:
                for other in set(range(rank.world_size)) - answers.keys():
                    if store.check([key := f"hang/{other}"]):
                        answers[other] = Answer(*json.loads(store.get(key)))
                time.sleep(_POLL_SECONDS / 5)

        if rank.world_size > 1:  # in a thread, because the store may be what hangs
            _in_a_thread(call_the_roll).join(_SECONDS_TO_ANSWER + rank.world_size / 500)
        if callers and callers != [1]:
            self._over.wait(SECONDS_TO_REPORT / 2)  # for the first caller to end the run
        if rank.world_size > 1 and callers != [1]:
            waited = f"rank {rank.index} waited {self._seconds:g} s (parallel.timeout_seconds)"
            suspect = "another rank" if callers else "rank 0 or its node, where the ranks meet,"
            failure = Failure(f"{waited}, and {suspect} hung.", silent=() if callers else (0,))
        else:
            failure = verdict(dict(answers), rank.world_size, self._seconds)
        if not self._over.is_set() or callers == [1]:
            leave_within(SECONDS_TO_REPORT, 1)
            rank.abort(failure)


def _in_a_thread(work: Callable[[], None]) -> threading.Thread:
    def quietly() -> None:
        with contextlib.suppress(RuntimeError, OSError):  # the store has gone
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread
