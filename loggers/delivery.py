"""Carries reports to one logger in a thread of its own, so that training never waits for it."""

from __future__ import annotations

import queue
import threading
from collections import deque

from steptally.loggers.base import Writer
from steptally.rows import LogEntry

CAPACITY = 1000


class Delivery:
    """A full queue drops its oldest report. A logger that raises is still offered the next one."""

    def __init__(self, name: str, writer: Writer) -> None:
        self.name = name
        #: The first thing that went wrong.
        self.trouble: str | None = None
        self._writer = writer
        self._queue: deque[LogEntry] = deque(maxlen=CAPACITY)
        # Not a Condition, which Ctrl-C in the training thread can leave locked or deaf.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sent = self._written = 0
        self._completed: bool | None = None
        # A daemon, because a logger that hangs must not keep the process alive.
        self._thread = threading.Thread(target=self._work, name=f"steptally {name}", daemon=True)
        self._thread.start()

    def send(self, report: LogEntry) -> None:
        if len(self._queue) == CAPACITY:
            self._blame(f"is {CAPACITY:,} reports behind, so its oldest are dropped")
        self._sent += 1
        self._queue.append(report)
        if self._bell.empty():
            self._bell.put(None)

    def end(self, completed: bool) -> None:
        """No more reports will come."""
        self._completed = completed
        self._bell.put(None)

    def wait(self, seconds: float) -> None:
        """After `end`, give the logger this long to write the rest and close."""
        try:
            self._thread.join(max(seconds, 0))
        finally:
            if self._thread.is_alive():
                self._blame("did not finish in time")
                self._queue.clear()

    def losses(self) -> str | None:
        """After `wait`, how many reports never arrived."""
        dropped = self._sent - self._written
        return f"{self.name} dropped {dropped:,} of {self._sent:,} reports." if dropped else None

    def _blame(self, trouble: str) -> None:
        self.trouble = self.trouble or trouble

    def _work(self) -> None:
        completed = None
        while completed is None:
            self._bell.get()
            completed = self._completed  # read first, so that no report can come after the rest
            self._write_queued()
        try:
            self._writer.close(completed)
        except Exception as error:
            self._blame(f"raised {type(error).__name__} as it closed: {error}")

    def _write_queued(self) -> None:
        while True:
            try:
                report = self._queue.popleft()
            except IndexError:
                return
            try:
                self._writer.write(report)
                self._written += 1
            except Exception as error:
                self._blame(f"raised {type(error).__name__}: {error}")
