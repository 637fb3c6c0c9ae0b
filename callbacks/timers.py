"""Named stopwatches, for what a `with` block cannot enclose.

This file stays outside `timing/`, because pickled callbacks name its classes by this path.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from steptally.callbacks.recorder import Recorder
from steptally.callbacks.tape import Interval, Moment
from steptally.callbacks.timing.clock import host_time
from steptally.callbacks.timing.spans import UserSpans
from steptally.errors import warn


class Timers:
    """The one timer of each name. `recorder` gives the recorder of the moment, if there is one.

    Pass a bound method: a copy of its object then has timers that follow the copy. A lambda or a
    local function cannot be copied, so the copy's timers are left with the host's clock.
    """

    def __init__(self, recorder: Callable[[], Recorder | None]) -> None:
        self._recorder: Callable[[], Recorder | None] | None = recorder
        self._timers: dict[str, Timer] = {}

    def __call__(self, name: str) -> Timer:
        name = str(name)
        return self._timers.get(name) or self._timers.setdefault(name, Timer(name, self))

    def recorder(self) -> Recorder | None:
        return None if self._recorder is None else self._recorder()

    def __getstate__(self) -> dict[str, Any]:
        source = self._recorder
        local = not hasattr(source, "__self__") and "<" in getattr(source, "__qualname__", "")
        return {"_recorder": None if local else source, "_timers": dict(self._timers)}


class Timer:
    """Adds up the seconds from each `start` to its `stop`, pauses included.

    In the training thread these are the device's seconds, and elsewhere the host's. Unlike a
    phase, a timer may overlap others in any way, and gives no metric.
    """

    def __init__(self, name: str, timers: Timers) -> None:
        self.name = name
        self._timers = timers
        self._total = 0.0
        self._warned = False
        self._started: Moment | None = None
        self._since: Moment | None = None  #: the start, or a reading after it
        #: Intervals that are not in the total yet, each with whoever will time it.
        self._waiting: deque[tuple[Interval, UserSpans | None]] = deque()
        self._locks: dict[int, threading.RLock] = {}

    def start(self) -> None:
        """Begin an interval, without waiting for the device."""
        with self._lock():
            if self._started is not None:
                return self._misused("was started while it was running")
            self._started = self._since = moment = Moment(host_time())
            self._stamp(moment)

    def stop(self) -> None:
        """End the interval, without waiting for the device."""
        with self._lock():
            if self._started is None:
                return self._misused("was stopped while it was not running")
            self._count_until_now(ends=self._started)
            self._started = self._since = None
            self._add_up()
        if (recorder := self._timers.recorder()) is not None:
            recorder.spans.pass_on()

    def elapsed(self, reset: bool = True) -> float:
        """The seconds since the last reset. A running timer counts up to now, and runs on.

        In the training thread this waits for the device. Another thread cannot, so there an
        interval that the device is still working on is left for a later reading.
        """
        with self._lock():
            self._count_until_now()
            self._add_up()
            if self._waiting and (spans := self._waiting[0][1]) is not None:
                spans.wait()
                self._add_up()
            total = self._total
            if reset:
                self._total = 0.0
            return total

    def _lock(self) -> threading.RLock:
        """Return this process's lock, since a fork may have copied the parent's while held."""
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())

    def _stamp(self, moment: Moment, interval: Interval | None = None) -> UserSpans | None:
        recorder = self._timers.recorder()
        on_device = recorder is not None and recorder.spans.stamp(moment, interval)
        return recorder.spans if recorder is not None and on_device else None

    def _count_until_now(self, ends: Moment | None = None) -> None:
        if self._since is not None:
            now = Moment(host_time())
            spans = self._stamp(now, None if ends is None else Interval(self.name, ends, now))
            self._waiting.append((Interval(self.name, self._since, now), spans))
            self._since = now

    def _add_up(self) -> None:
        while self._waiting:
            interval, spans = self._waiting[0]
            if interval.last.device is None and spans is not None and spans.has_clock:
                return
            start, end = self._waiting.popleft()[0].bounds()
            self._total += end - start

    def _misused(self, how: str) -> None:
        if not self._warned:
            self._warned = True
            recorder = self._timers.recorder()
            say = warn if recorder is None else recorder.guard.warn
            say(f"the timer {self.name!r} {how}. Such calls are ignored: pair start() with stop().")

    def __getstate__(self) -> tuple[str, Timers, float, bool]:
        return self.name, self._timers, self.elapsed(reset=False), self._started is not None

    def __setstate__(self, state: tuple[str, Timers, float, bool]) -> None:
        name, timers, total, running = state
        Timer.__init__(self, name, timers)
        self._total = total
        if running:  # from now, since the copy may be on another host's clock
            self._started = self._since = Moment(host_time())
