"""The files of a run as streams of rows, with each repeated step left to the later attempt."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from steptally.analysis.errors import AnalysisError
from steptally.analysis.runs.fields import StepStruct, as_row
from steptally.analysis.runs.files import record_files
from steptally.analysis.runs.repeats import Repeats
from steptally.analysis.runs.rows import Header, RecordFile
from steptally.rows import End, Note, Row, Span, Start, Step

_PEEK = 2**14


class Batch(NamedTuple):
    """Some rows of a file. The steps are structs that stand in for them, which is quicker."""

    before: list[Row]  #: what came before the first of the steps
    steps: list[Step]
    after: list[Row]


class Extent(NamedTuple):
    """What the two ends of a file tell."""

    steps: range
    start: float  #: Unix time
    end: float


class Attempt:
    """What one process wrote. Most of what it knows, it learns as its `batches` are read."""

    def __init__(self, file: RecordFile, header: Header) -> None:
        self.file = file
        self.header = header
        self.start = Start()
        self.length = 0.0
        self.remarks: dict[str, None] = {}  #: the texts of its note rows
        self.end: End | None = None
        self.shares_rank = False  #: with a process that ran at the same time
        self.repeats = Repeats()

    @property
    def origin(self) -> float:
        """The Unix time from which its rows count."""
        return self.header.wall_time if self.start.wall_time is None else self.start.wall_time

    def batches(self) -> Iterator[Batch]:
        """The rows that have not been read yet."""
        for structs in self.file.structs():
            if last := next((x for x in reversed(structs) if type(x) is StepStruct), None):
                self.length = max(self.length, last.end or 0.0)
            rows = [x if type(x) is StepStruct else self._seen(as_row(x)) for x in structs]
            yield _as_batch(list(self.repeats.surviving(rows)) if self.repeats.later else rows)
        yield Batch([], [], [*self.repeats.leftovers()])

    def _seen(self, row: Row) -> Row:
        if isinstance(row, Span):
            self.length = max(self.length, row.end)
        elif isinstance(row, Start):
            self.start = row
        elif isinstance(row, Note):
            self.remarks[row.text] = None
        elif isinstance(row, End):
            self.end, self.length = row, max(self.length, row.end or 0.0)
        return row

    def extent(self) -> Extent:
        """Without reading the file's middle, where that is possible."""
        origin, first = self.header.wall_time, None
        for row in RecordFile(self.file.path).rows():
            if isinstance(row, Start) and row.wall_time is not None:
                origin = row.wall_time
            elif isinstance(row, Step):
                first = row.step
                break
        last, length, size = None, 0.0, _PEEK
        while True:
            for row in RecordFile(self.file.path).tail(size).rows():
                if isinstance(row, Step | Span):
                    length = max(length, row.end or 0.0)
                    last = row.step if isinstance(row, Step) else last
            if first is None or last is not None or size > self.file.path.stat().st_size:
                break
            size *= 8
        steps = range(0) if first is None or last is None else range(first, last + 1)
        return Extent(steps, origin, origin + length)


def _as_batch(rows: list[Any]) -> Batch:
    steps = [row for row in rows if type(row) is StepStruct]
    if len(steps) == len(rows):
        return Batch([], steps, [])
    before = list(itertools.takewhile(lambda row: type(row) is not StepStruct, rows))
    return Batch(before, steps, [x for x in rows[len(before) :] if type(x) is not StepStruct])


def open_run(run: str | os.PathLike[str]) -> tuple[list[Attempt], list[Path]]:
    """The attempts by rank and number, and the files that end before their header does."""
    files = [RecordFile(path) for path in record_files(run)]
    attempts = [Attempt(file, file.header) for file in files if file.header is not None]
    if not attempts:
        raise AnalysisError(
            f"{os.fspath(run)} holds no rows: it ends before its header, or is no run record."
        )
    attempts.sort(key=lambda x: (x.header.rank, x.header.attempt, x.header.wall_time))
    for group in by_rank(attempts).values():
        if len(group) > 1:
            _settle(group)
    return attempts, [file.path for file in files if file.header is None]


def by_rank(attempts: Sequence[Attempt]) -> dict[int, list[Attempt]]:
    groups = itertools.groupby(attempts, key=lambda attempt: attempt.header.rank)
    return {rank: list(group) for rank, group in groups}


def _settle(attempts: Sequence[Attempt]) -> None:
    """Tell each attempt of one rank which of its steps the later ones took."""
    extents = [(attempt, attempt.extent()) for attempt in attempts]
    for (early, ours), (late, theirs) in itertools.combinations(extents, 2):
        processes = {(x.header.host, x.header.process) for x in (early, late)}
        start, stop = (
            max(ours.steps.start, theirs.steps.start),
            min(ours.steps.stop, theirs.steps.stop),
        )
        # If they ran side by side, neither resumed the other, whatever their numbers say.
        if len(processes) > 1 and ours.start < theirs.end and theirs.start < ours.end:
            early.shares_rank = True
        elif start < stop:
            early.repeats.later.append((late.header.attempt, range(start, stop)))
