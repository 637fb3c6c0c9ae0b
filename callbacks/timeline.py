"""Marks on a device's queue, and the times that they turn into once the device has got there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from steptally.callbacks.device import Clock
from steptally.names import OTHER
from steptally.rows import Span


@dataclass(eq=False)
class OpenSpan:
    name: str
    pause: bool
    parent: str | None
    start: float | None = None
    time: float = 0.0


#: A mark, the phase that it ends (None: that of the next lap), the spans open up to it, and the
#: one among them that it closes. A plain tuple, since a step makes ten of them.
Lap = tuple[Any, str | None, tuple[OpenSpan, ...], OpenSpan | None]


class Reading(NamedTuple):
    """The times of one run of laps."""

    start: float
    end: float
    phases: dict[str, float]
    user_phases: dict[str, float]
    spans: list[Span]


class Timeline:
    """Every moment belongs to exactly one lap, so the phases and pauses add up to the wall time."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._laps: list[Lap] = []
        self._open: tuple[OpenSpan, ...] = ()
        self._read_mark = clock.mark()
        self._read_time = 0.0
        self._lapping = not clock.blocking

    def lap(self, phase: str) -> None:
        """Name the time since the previous lap. Inside a pause, this does nothing."""
        if self._lapping:
            self._laps.append((self.clock.mark(), phase, self._open, None))

    def open(self, name: str, pause: bool) -> OpenSpan | None:
        if not (pause or self._lapping):
            return None
        span = OpenSpan(name, pause, self._open[-1].name if self._open else None)
        self._mark_border(None, (*self._open, span))
        return span

    def close(self, span: OpenSpan) -> None:
        self._mark_border(span, tuple(other for other in self._open if other is not span))

    def _mark_border(self, closes: OpenSpan | None, now_open: tuple[OpenSpan, ...]) -> None:
        self._laps.append((self.clock.mark(), None, self._open, closes))
        self._open = now_open
        self._lapping = not (self.clock.blocking or any(span.pause for span in now_open))

    def cut(self, wait: bool) -> list[Lap]:
        """End a step, and hand over its laps for `read`."""
        mark = self.clock.mark()
        if wait:
            self.clock.wait(mark)
        laps, self._laps = self._laps, []
        laps.append((mark, OTHER, self._open, None))
        return laps

    def read(self, laps: list[Lap]) -> Reading | None:
        """The times of the oldest unread cut, or None while the device is still working on it."""
        elapsed = self.clock.elapsed
        if elapsed(self._read_mark, laps[-1][0]) is None:
            return None
        start = now = self._read_time
        previous = self._read_mark
        phases: dict[str, float] = {}
        user_phases: dict[str, float] = {}
        spans = []
        unnamed = 0.0
        for mark, phase, inside, closes in laps:
            seconds = elapsed(previous, mark)
            if seconds is None:
                raise RuntimeError("the device reached its marks out of order")
            if not (inside and _charge(inside, now, seconds, user_phases)):
                unnamed += seconds
            if phase is not None:
                phases[phase] = phases.get(phase, 0.0) + unnamed
                unnamed = 0.0
            previous, now = mark, now + seconds
            if closes is not None and closes.start is not None:
                spans.append(
                    Span(closes.name, closes.pause, closes.parent, closes.start, now, closes.time)
                )
        self._read_mark, self._read_time = previous, now
        return Reading(start, now, phases, user_phases, spans)


def _charge(
    inside: tuple[OpenSpan, ...], now: float, seconds: float, user_phases: dict[str, float]
) -> bool:
    """Add a lap to the spans around it, and say whether it was paused."""
    for span in inside:
        if span.start is None:
            span.start = now
    pauses = [span for span in inside if span.pause]
    for span in pauses[-1:] or inside:
        span.time += seconds
    if not pauses:
        for name in dict.fromkeys(span.name for span in inside):
            user_phases[name] = user_phases.get(name, 0.0) + seconds
    return bool(pauses)
