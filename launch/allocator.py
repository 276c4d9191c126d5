"""Settles glibc's allocator for training on a CPU, where every step asks for the same memory."""

import ctypes
import os
import platform

# From malloc.h.
_MXFAST, _TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = 1, -1, -4, -8


def keep_freed_memory() -> None:
    """Reuse what is freed. Given back to the system, it is faulted in again page by page.

    A user's own MALLOC_* or GLIBC_TUNABLES settings stand.
    """
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if chosen or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_MXFAST, 0)  # small freed blocks join their neighbours at once
    libc.mallopt(_ARENA_MAX, 1)  # or each thread would keep a heap of its own
