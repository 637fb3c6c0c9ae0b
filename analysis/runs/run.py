"""`load`, which reads a whole run record into memory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from steptally.analysis.runs.attempts import Attempt, open_run
from steptally.analysis.runs.column_builders import StepColumnBuilder
from steptally.analysis.runs.events import AttemptRows, Event, Kind, events_named, totals_by_name
from steptally.analysis.runs.notes import notes_on
from steptally.analysis.runs.phase_tree import Nesting, nesting_of, phase_tree_text
from steptally.analysis.runs.waiting import Straggler, straggler
from steptally.rows import Span, Step
from steptally.text import printable


def load(run: str | os.PathLike[str]) -> Run:
    """Read a run's folder, a log folder that holds one run, or one file of a record.

    What is merely incomplete opens, and `notes` says so. Anything else raises AnalysisError.
    """
    attempts, headless = open_run(run)
    return Run([_read(attempt) for attempt in attempts], notes_on(attempts, headless))


def _read(attempt: Attempt) -> AttemptRows:
    steps: list[Step] = []
    spans: list[Span] = []
    for chunk in attempt.chunks():
        steps += chunk.steps
        spans += chunk.spans
    return AttemptRows(attempt.header, attempt.origin, steps, spans)


class Run:
    """What `load` returns. `print(run)` gives one line for each phase."""

    def __init__(self, attempts: Sequence[AttemptRows], notes: Sequence[str]) -> None:
        self._attempts = attempts
        self._totals = totals_by_name(attempts)
        steps: dict[int, list[Step]] = {}
        for attempt in attempts:
            steps.setdefault(attempt.header.rank, []).extend(attempt.steps)

        #: Every name that has events: the three sets below, and the steps' own under `tally/`.
        self.phases = frozenset(self._totals)
        #: The names given to `tally.phase`.
        self.user_phases = self._names("phase")
        self.pauses = self._names("pause")
        self.timers = self._names("timer")
        #: Each parent's children. Under None are the names that ran with no parent.
        self.nesting: Nesting = nesting_of(self._totals)
        self.ranks = tuple(steps)
        #: Each rank's step rows, in order.
        self.steps: Mapping[int, tuple[Step, ...]] = {
            rank: tuple(sorted(rows, key=lambda row: row.step)) for rank, rows in steps.items()
        }
        unended = [
            f"{parent!r} is a parent with no event: it never ended, or its file was not read."
            for parent in self.nesting
            if parent is not None and parent not in self.phases
        ]
        self.notes = tuple(map(printable, [*notes, *unended]))

    def _names(self, kind: Kind) -> frozenset[str]:
        return frozenset(name for name, totals in self._totals.items() if kind in totals.kinds)

    def events(self, name: str) -> tuple[Event, ...]:
        """All processes' events of this name, by their start; none for a name that never ran."""
        return tuple(events_named(name, self._attempts))

    def waited_for(self) -> Straggler | None:
        """The rank that held up the others, or None if no one rank stands out from the noise."""
        processes = []
        for attempt in self._attempts:
            columns = StepColumnBuilder()
            columns.add(attempt.steps)
            processes.append((attempt.header, columns.columns()))
        return straggler(processes)

    def __str__(self) -> str:
        return phase_tree_text(self._totals, self.nesting)

    def __repr__(self) -> str:
        steps = max(map(len, self.steps.values()))
        return f"<Run: ranks={len(self.ranks)}, steps={steps}, phases={len(self.phases)}>"
