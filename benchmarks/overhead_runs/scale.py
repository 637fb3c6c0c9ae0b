"""Weighs a process: what the system has given it, and what it has in use."""

from __future__ import annotations

import ctypes
import gc
import sys
from typing import NamedTuple

from overhead_runs.pace import Pace

_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


class Weight(NamedTuple):
    private: int
    blocks: int  #: of Python's own allocator, up to 512 bytes each
    heap: tuple[int, int] | None  #: malloc's bytes in use and free, where glibc tells


def _heap() -> tuple[int, int] | None:
    ask = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if ask is None:
        return None
    ask.restype = _Mallinfo
    info = ask()
    return info.uordblks + info.hblkhd, info.fordblks


class Scale(Pace):
    """Weighs the process after a tenth of the steps, and after all."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self.readings: list[Weight] = []

    def step(self) -> None:
        super().step()
        if self.taken in (self.steps // 10, self.steps):
            import psutil

            self.drain()
            gc.collect()
            # Linux drops the pages of idle libraries, which would hide a leak.
            memory = psutil.Process().memory_info()
            private = memory.rss - getattr(memory, "shared", 0)
            self.readings.append(Weight(private, sys.getallocatedblocks(), _heap()))
