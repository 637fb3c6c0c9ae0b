"""A buffered, append-only file whose writes reach the operating system within a second."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

_FLUSH_SECONDS = 1.0


class Appender:
    """Creates a new file, or raises FileExistsError. A forked child process writes nothing."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", 0)  # a fork would write a buffer of Python's as it exits
        self._held = bytearray()
        self._process = os.getpid()
        self._flushing = threading.Lock()
        self._flush_at = 0.0
        self._fault: OSError | None = None
        self._timer: threading.Timer | None = None
        self._is_timed = False

    def add(self, data: bytes) -> None:
        self._held.extend(data)
        if time.monotonic() >= self._flush_at:
            self.flush()
        elif not self._is_timed:
            self._set_timer()

    def _set_timer(self) -> None:
        """Schedule a flush, since a run that hangs may never write again."""
        if self._timer is not None:
            self._timer.join()  # it is in its last flush, if not done
        timer = threading.Timer(_FLUSH_SECONDS, self._flush_late)
        timer.name, timer.daemon, self._is_timed = "steptally record", True, True
        with contextlib.suppress(RuntimeError):  # no thread starts as the interpreter exits
            timer.start()
            self._timer = timer

    def _flush_late(self) -> None:
        self._is_timed = False
        with contextlib.suppress(OSError):  # the next flush raises it again
            self.flush()

    def flush(self) -> None:
        if os.getpid() != self._process:  # before the lock, which a fork may have got held
            self._held.clear()
            return
        with self._flushing:
            if self._fault is not None:  # a later piece must not follow a torn one
                raise self._fault
            data = bytes(self._held)
            del self._held[: len(data)]  # another thread may have added more
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                self._fault = error
                raise
            self._flush_at = time.monotonic() + _FLUSH_SECONDS

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        with self._file:
            self.flush()
