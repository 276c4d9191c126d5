"""Tunes how a rank uses the host: its number of threads, its scheduling and its allocator."""

import contextlib
import ctypes
import os
import platform

from meshmoe.launch.rank import Rank
from meshmoe.launch.slurm.step import task_cores

# Parameters of `mallopt`, from malloc.h.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_cores(rank: Rank) -> int | None:
    """Divide the node's cores among its ranks, and return this rank's number of threads.

    None means that torch's default stands. With more ranks than cores, this also switches the
    process to batch scheduling.
    """
    cores = usable_cores()
    if rank.local_size > cores and hasattr(os, "SCHED_BATCH"):
        # gloo's network thread spins on a lock that the thread it has just pre-empted holds.
        # Batch scheduling turns that pre-emption off, and a small collective is 4 times as fast.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if "OMP_NUM_THREADS" in os.environ:
        return None
    if allocated := task_cores():
        # srun may have bound the task to its cores, and then `cores` is already this rank's part.
        return min(allocated, cores)
    if rank.local_size == 1:
        return None
    return max(1, cores // rank.local_size)


def keep_freed_memory() -> None:
    """Make glibc's allocator reuse freed memory instead of returning it to the system.

    On a CPU every step allocates the same tensors, and memory that was returned would be faulted
    in again page by page. If the user has set MALLOC_* or GLIBC_TUNABLES, nothing is changed.
    """
    tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never shrink the heap
    libc.mallopt(_M_MMAP_MAX, 0)  # take large blocks from the heap too
    libc.mallopt(_M_MXFAST, 0)  # coalesce small freed blocks at once
    libc.mallopt(_M_ARENA_MAX, 1)  # one heap for all threads
