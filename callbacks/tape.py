"""Marks on a device's queue, and the times that they turn into once the device has got there."""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from steptally import names
from steptally.callbacks.backend import Clock, HostClock
from steptally.rows import Span

host_time = HostClock().mark


@dataclass(eq=False, slots=True)
class OpenSpan:
    name: str
    pause: bool
    parent: str | None
    resting: bool
    metric: str  #: its name among a step's `user_phases`
    start: float | None = None
    time: float = 0.0


@dataclass(eq=False, slots=True)
class Moment:
    """A point in the program that a timer holds on to. Both times are on the host's clock."""

    host: float  #: when the host was there
    device: float | None = None  #: when the device was, once its mark has been read
    parent: str | None = None  #: the innermost span that was open


class Interval(NamedTuple):
    """From a timer's start to its stop."""

    name: str
    first: Moment
    last: Moment

    def bounds(self) -> tuple[float, float]:
        """On the device's time, but for an end that the device did not see."""
        first, last = self.first, self.last
        end = last.host if last.device is None else last.device
        start = first.host if first.device is None or first.device > end else first.device
        return min(start, end), end

    def row(self, origin: float, thread: str) -> Span:
        start, end = self.bounds()
        parent, time = self.first.parent, end - start
        return Span(self.name, False, parent, start - origin, end - origin, time, thread, True)


class _Border(enum.Enum):
    STEP = enum.auto()
    REST = enum.auto()
    RESUME = enum.auto()


_STEP = _Border.STEP  # an enum is slow to look into
_Ending = OpenSpan | Moment | Interval | _Border

#: A mark, the phase that it ends (None: that of the next lap), the spans open up to it, and what
#: else ends at it. A plain tuple, since a step makes ten of them.
Lap = tuple[Any, str | None, tuple[OpenSpan, ...], _Ending | None]


class Reading(NamedTuple):
    """The times of one step."""

    start: float
    end: float
    phases: dict[str, float]
    user_phases: dict[str, float]
    rest: float


class Timeline:
    """Every moment belongs to one lap, so phases, pauses and rests add up to the wall time.

    The recorder adds the plain laps to `unread` itself, while `lapping`, which saves a call each.
    It serves the training thread alone. `origin` is the host's time as it is made.
    """

    def __init__(self, clock: Clock, origin: float, resting: bool, thread: str) -> None:
        self.clock = clock
        self.unread: deque[Lap] = deque()
        self.done: deque[Span | Reading] = deque()  #: in order, for the recorder to take
        self.now = 0.0  #: the time of the last mark that has been read
        self._origin = origin
        self._thread = thread
        # Where the host is.
        self.inside: tuple[OpenSpan, ...] = ()
        self._resting = resting
        self._set_state()
        # Where the device is, as far as has been read.
        self._read_mark = clock.mark()
        self._read_resting = resting
        self._in_read = False
        self._step_start = self._unnamed = self._rest = 0.0
        self._phases: dict[str, float] = {}
        self._user_phases: dict[str, float] = {}

    def _set_state(self) -> None:
        self.in_step = not (self._resting or any(span.pause for span in self.inside))
        self.lapping = self.in_step and not self.clock.blocking

    def _mark(self, phase: str | None, ending: _Ending | None) -> Any:
        mark = self.clock.mark()
        self.unread.append((mark, phase, self.inside, ending))
        return mark

    @property
    def innermost(self) -> str | None:
        return self.inside[-1].name if self.inside else None

    def open(self, name: str, pause: bool, parent: str | None) -> OpenSpan | None:
        if self.clock.blocking and self.in_step and not pause:
            return None
        parent = self.innermost if parent is None else parent
        span = OpenSpan(name, pause, parent, self._resting, names.user_phase(name))
        self._mark(None, None)
        self.inside += (span,)
        if pause:
            self._set_state()
        return span

    def close(self, span: OpenSpan) -> None:
        self._mark(None, span)
        self.inside = tuple(other for other in self.inside if other is not span)
        if span.pause:
            self._set_state()

    def set_resting(self, resting: bool) -> None:
        # What the loop did just before a rest is no part of the first lap after it.
        self._mark(names.OTHER if resting else None, _Border.REST if resting else _Border.RESUME)
        self._resting = resting
        self._set_state()

    def stamp(self, ending: Moment | Interval | None) -> Any:
        """Mark a point that leaves the laps around it as they are."""
        return self._mark(None, ending)

    def end_step(self) -> Any:
        return self._mark(names.OTHER, _STEP)

    def wait(self) -> None:
        """Block until every mark can be read."""
        if self.unread:
            self.clock.wait(self.unread[-1][0])

    def read(self) -> None:
        """Turn the marks that the device has passed into times. Never blocks."""
        if self._in_read:  # half a lap has been added, so every later time would be wrong
            raise RuntimeError("an interrupt cut into the reading of a step's times.")
        elapsed, unread, self._in_read = self.clock.elapsed, self.unread, True
        while unread and (seconds := elapsed(self._read_mark, unread[0][0])) is not None:
            self._read_mark, phase, inside, ending = unread.popleft()
            if not (inside and self._charge(inside, seconds)):
                if self._read_resting:
                    self._rest += seconds
                else:
                    self._unnamed += seconds
            self.now += seconds
            if phase is not None:
                self._phases[phase] = self._phases.get(phase, 0.0) + self._unnamed
                self._unnamed = 0.0
            if ending is not None:
                self._end(ending)
        self._in_read = False

    def _charge(self, inside: tuple[OpenSpan, ...], seconds: float) -> bool:
        """Add a lap to the spans around it, and say whether it was paused."""
        for span in inside:
            if span.start is None:
                span.start = self.now
        for span in reversed(inside):
            span.time += seconds
            if span.pause:
                return True
        if not self._read_resting:
            spent = self._user_phases
            for name in dict.fromkeys([span.metric for span in inside]):
                spent[name] = spent.get(name, 0.0) + seconds
        return False

    def _end(self, ending: _Ending) -> None:
        now = self.now
        if ending is _STEP:
            self.done.append(
                Reading(self._step_start, now, self._phases, self._user_phases, self._rest)
            )
            self._step_start, self._phases, self._user_phases, self._rest = now, {}, {}, 0.0
        elif isinstance(ending, _Border):
            self._read_resting = ending is _Border.REST
        elif isinstance(ending, Moment):
            ending.device = self._origin + now
        elif isinstance(ending, Interval):
            ending.last.device = self._origin + now
            self.done.append(ending.row(self._origin, self._thread))
        elif ending.start is not None:
            row = (ending.name, ending.pause, ending.parent, ending.start, now, ending.time)
            self.done.append(Span(*row, self._thread, resting=ending.resting or None))
