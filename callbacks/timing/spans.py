"""The phases, pauses and timers of the user's, in whichever thread or process they run."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from steptally import names
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.guard import TIMING
from steptally.callbacks.tape import Interval, Moment, OpenSpan, Timeline, host_time
from steptally.rows import Span

T = TypeVar("T")

#: Marks that may pile up before they are read in the middle of a step.
_BACKLOG = 1000


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.open: list[str] = []


class UserSpans:
    """The training thread is timed on the device's clock, and every other on the host's.

    A forked child has copies of our locks and of the record's file, so there nothing is touched.
    """

    def __init__(
        self, aggregator: Aggregator, collect: Callable[[], None], fence: Callable[[], None] | None
    ) -> None:
        self._timeline: Timeline | None = None
        self.resting = False
        self._aggregator = aggregator
        self._guard = aggregator.guard
        self._collect = collect
        self._fence = fence
        self._process = os.getpid()
        self._thread: int | None = threading.get_ident()
        self._origin: float | None = None
        self._stepped = False
        self._nesting = _Nesting()
        self._lock = threading.RLock()
        self._beside: dict[str, float] = {}

    def start(
        self, timeline: Timeline | None, origin: float, resting: bool, thread: int | None
    ) -> None:
        self._timeline, self._origin, self.resting = timeline, origin, resting
        self._thread = thread

    def close(self) -> None:
        with self._lock:
            self._timeline = self._origin = None

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def in_training_thread(self) -> bool:
        return threading.get_ident() == self._thread and not self.forked

    @property
    def has_clock(self) -> bool:
        """Whether the marks made so far will still be read."""
        return self._timeline is not None and TIMING not in self._guard.failed and not self.forked

    def _mark(self, method: Callable[..., T], *args: Any) -> T | None:
        if self._timeline is None or self.forked:
            return None
        if self._fence is not None:
            self._guard.call(TIMING, self._fence)
        return self._guard.call(TIMING, method, self._timeline, *args)

    @property
    def _urgent(self) -> bool:
        """No step may come to pass the rows on, and the process may be killed."""
        return self.resting or not self._stepped

    def _pass_on(self, urgent: bool = False) -> None:
        urgent = urgent or self._urgent
        backlog = self._timeline is not None and len(self._timeline.unread) > _BACKLOG
        if (urgent or backlog) and self.in_training_thread:
            self._collect()
            if urgent:
                self._aggregator.flush()

    def set_resting(self, resting: bool) -> None:
        if resting != self.resting:
            self.resting = resting
            self._mark(Timeline.set_resting, resting)
            self._pass_on()

    def end_step(self) -> dict[str, float] | None:
        """The seconds of the other threads' phases that ended in this step."""
        self._stepped = True
        if not self._beside:
            return None
        with self._lock:
            beside, self._beside = self._beside, {}
        return beside

    def open(self, name: str, pause: bool, parent: str | None) -> OpenSpan | None:
        """Begin a span of the training thread's."""
        span = self._mark(Timeline.open, name, pause, parent)
        self._pass_on(urgent=pause)  # it may be long, and the run may be killed in it
        return span

    def end(self, span: OpenSpan | None) -> None:
        if span is not None:
            self._mark(Timeline.close, span)
            self._pass_on()

    @contextlib.contextmanager
    def on_host(self, name: str, parent: str | None) -> Iterator[None]:
        """A phase of any other thread's."""
        around, thread = self._nesting.open, threading.current_thread().name
        parent = self._innermost() if parent is None else parent
        around.append(name)
        start = host_time()
        try:
            yield
        finally:
            end = host_time()
            del around[-1 - around[::-1].index(name)]  # coroutines need not end in order
            if (origin := self._origin) is not None:
                row = Span(name, False, parent, start - origin, end - origin, end - start, thread)
                self._add(row, counts=name not in around)

    def _innermost(self) -> str | None:
        around = self._nesting.open
        return around[-1] if around else None

    def _add(self, row: Span, counts: bool) -> None:
        if self.forked:
            return
        with self._lock:
            if self._origin is None:
                return
            if counts and (timeline := self._timeline) is not None and timeline.in_step:
                name = names.user_phase(row.name)
                self._beside[name] = self._beside.get(name, 0.0) + row.time
            self._aggregator.add(row)
            if self._urgent:
                self._aggregator.flush()

    def stamp(self, moment: Moment, interval: Interval | None = None) -> bool:
        """Place a timer's moment, which may end `interval`. True if the device will time it."""
        if self.in_training_thread and self._timeline is not None and self.has_clock:
            moment.parent = self._timeline.innermost
            self._mark(Timeline.stamp, interval or moment)
            return True
        moment.parent = self._innermost()
        if interval is not None and (origin := self._origin) is not None:
            self._add(interval.row(origin, threading.current_thread().name), counts=False)
        return False

    def stopped(self) -> None:
        """A timer has stopped, and holds no lock: loggers may run from here."""
        self._pass_on()

    def wait(self) -> None:
        """Give every moment so far its time, if this is the thread that can."""
        if self.in_training_thread and (timeline := self._timeline) is not None:
            self._guard.call(TIMING, timeline.wait)
            self._guard.call(TIMING, timeline.read)
