"""Spans and steps as events, on one time axis for all processes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from steptally import names
from steptally.analysis.runs.column_builders import kind_of
from steptally.rows import Header, Span, Step

#: Ours have a prefix, since the user may have a "step" or a "data" of their own.
STEP = names.PREFIX + "step"

Kind = Literal["phase", "pause", "timer", "step"]


class AttemptRows(NamedTuple):
    """The rows of one attempt of one rank, held in memory."""

    header: Header
    origin: float  #: the Unix time from which its rows count
    steps: Sequence[Step]
    spans: Sequence[Span]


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


@dataclass(slots=True)
class Totals:
    """The totals over all events of one name."""

    count: int = 0
    time: float = 0.0
    kinds: set[Kind] = field(default_factory=set)
    processes: set[tuple[str, int]] = field(default_factory=set)
    parents: dict[str | None, float] = field(default_factory=dict)  #: each one's first start


#: An event's first six fields, and its thread. Each step has several, so they are made on demand.
_Bare = tuple[str, str | None, Kind, float, float, float, str | None]


def _of_spans(attempt: AttemptRows) -> Iterator[_Bare]:
    origin = attempt.origin
    for span in attempt.spans:
        start, end = origin + span.start, origin + span.end
        yield span.name, span.parent, kind_of(span), start, end, span.time, span.thread


def _of_steps(attempt: AttemptRows) -> Iterator[_Bare]:
    origin, thread = attempt.origin, attempt.header.thread
    for step in attempt.steps:
        if step.start is None or step.end is None or step.time is None:
            continue
        start, end = origin + step.start, origin + step.end
        if step.flags:  # under another name, so that the means match `summary()`
            yield names.PREFIX + step.flags[0], None, "step", start, end, step.time, thread
            continue
        yield STEP, None, "step", start, end, step.time, thread
        for phase, seconds in (step.phases or {}).items():
            yield names.PREFIX + phase, STEP, "step", start, end, seconds, thread


def events_named(name: str, attempts: Sequence[AttemptRows]) -> list[Event]:
    events = []
    for attempt in attempts:
        header = attempt.header
        steps = _of_steps(attempt) if name.startswith(names.PREFIX) else ()
        for bare in itertools.chain(_of_spans(attempt), steps):
            if bare[0] == name:
                place = header.host, header.process, bare[6], header.rank, header.attempt
                events.append(Event(*bare[:6], *place))
    return sorted(events, key=lambda event: (event.start, -event.end))


def totals_by_name(attempts: Sequence[AttemptRows]) -> dict[str, Totals]:
    by_name: defaultdict[str, Totals] = defaultdict(Totals)
    for attempt in attempts:
        process = attempt.header.host, attempt.header.process
        every = itertools.chain(_of_steps(attempt), _of_spans(attempt))
        for name, parent, kind, start, _, time, _ in every:
            totals = by_name[name]
            totals.count += 1
            totals.time += time
            totals.kinds.add(kind)
            totals.processes.add(process)
            if start < totals.parents.get(parent, math.inf):
                totals.parents[parent] = start
    return dict(sorted(by_name.items(), key=lambda item: min(item[1].parents.values(), default=0)))
