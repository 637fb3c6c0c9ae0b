"""Spans and steps as events, on one time axis for all processes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from steptally import names
from steptally.analysis.runs.attempts import Attempt

#: Ours have a prefix, since the user may have a "step" or a "data" of their own.
STEP = names.PREFIX + "step"

Kind = Literal["phase", "pause", "timer", "step"]


@dataclass(frozen=True, slots=True)
class Event:
    """One run of a phase. `start` and `end` are Unix time, by the clock of `host`.

    A step's standard phases come in pieces, so each has its step's `start` and `end`.
    """

    name: str
    parent: str | None
    kind: Kind
    start: float
    end: float
    #: Seconds from `start` to `end`, less the pauses inside it.
    time: float
    host: str
    process: int
    thread: str | None
    rank: int
    attempt: int


def events_of(attempt: Attempt) -> Iterator[Event]:
    header, origin = attempt.header, attempt.origin
    event = partial(
        Event, host=header.host, process=header.process, rank=header.rank, attempt=header.attempt
    )
    for span in attempt.spans:
        kind: Kind = "timer" if span.timer else "pause" if span.pause else "phase"
        start, end, thread = origin + span.start, origin + span.end, span.thread or header.thread
        yield event(span.name, span.parent, kind, start, end, span.time, thread=thread)
    for step in attempt.steps:
        if step.start is None or step.end is None or step.time is None:
            continue
        part = partial(
            event,
            kind="step",
            start=origin + step.start,
            end=origin + step.end,
            thread=header.thread,
        )
        if step.flags:  # apart, so that the means are those of `summary()`
            yield part(names.PREFIX + step.flags[0], None, time=step.time)
            continue
        yield part(STEP, None, time=step.time)
        for phase, seconds in (step.phases or {}).items():
            yield part(names.PREFIX + phase, STEP, time=seconds)
