"""Runs one logger in a thread of its own, so that training never waits for it."""

from __future__ import annotations

import queue
import threading
from collections import deque

from steptally.loggers.base import Writer
from steptally.rows import LogEntry

CAPACITY = 1000


class Delivery:
    """The queue and the thread of one logger.

    A full queue drops its oldest entry. A logger that raises is still given the next one.
    """

    def __init__(self, name: str, writer: Writer) -> None:
        self.name = name
        #: The logger's first failure, as the end of a sentence that begins with its name.
        self.trouble: str | None = None
        self._writer = writer
        self._queue: deque[LogEntry] = deque(maxlen=CAPACITY)
        # Not a Condition, which Ctrl-C in the training thread can leave locked or unnotified.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sent = self._written = 0
        self._completed: bool | None = None
        # A daemon, because a logger that hangs must not keep the process alive.
        self._thread = threading.Thread(target=self._work, name=f"steptally {name}", daemon=True)
        self._thread.start()

    def send(self, entry: LogEntry) -> None:
        if len(self._queue) == CAPACITY:
            self._note_trouble(f"is {CAPACITY:,} reports behind, so its oldest are dropped")
        self._sent += 1
        self._queue.append(entry)
        if self._wakeups.empty():
            self._wakeups.put(None)

    def end(self, completed: bool) -> None:
        """Tell the thread to close the logger once the queue is empty."""
        self._completed = completed
        self._wakeups.put(None)

    def wait(self, seconds: float) -> None:
        """After `end`, give the logger this long to write the rest and close."""
        try:
            self._thread.join(max(seconds, 0))
        finally:
            if self._thread.is_alive():
                self._note_trouble("did not finish in time")
                self._queue.clear()

    def losses(self) -> str | None:
        """After `wait`, return a sentence on the entries that were dropped, if any were."""
        dropped = self._sent - self._written
        return f"{self.name} dropped {dropped:,} of {self._sent:,} reports." if dropped else None

    def _note_trouble(self, trouble: str) -> None:
        self.trouble = self.trouble or trouble

    def _work(self) -> None:
        completed = None
        while completed is None:
            self._wakeups.get()
            completed = self._completed  # read first, so that the queue then holds every entry
            self._write_queued()
        try:
            self._writer.close(completed)
        except Exception as error:
            self._note_trouble(f"raised {type(error).__name__} as it closed: {error}")

    def _write_queued(self) -> None:
        while True:
            try:
                entry = self._queue.popleft()
            except IndexError:
                return
            try:
                self._writer.write(entry)
                self._written += 1
            except Exception as error:
                self._note_trouble(f"raised {type(error).__name__}: {error}")
