"""The files of a run in memory, with each repeated step left to the later attempt."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from steptally import names
from steptally.analysis.runs.rows import Header, RecordFile
from steptally.rows import End, Note, Span, Start, Step

_RANKS_SHOWN = 8


@dataclass
class Attempt:
    """What one process wrote."""

    header: Header
    origin: float  #: the Unix time from which its rows count
    length: float = 0.0
    steps: list[Step] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  #: its note rows
    end: End | None = None

    @classmethod
    def read(cls, file: RecordFile, header: Header) -> Attempt:
        attempt = cls(header, header.wall_time)
        for row in file.rows():
            if isinstance(row, Step):
                attempt.steps.append(row)
            elif isinstance(row, Span):
                attempt.spans.append(row)
            elif isinstance(row, Start) and row.wall_time is not None:
                attempt.origin = row.wall_time
            elif isinstance(row, Note):
                attempt.remarks.append(row.text)
            elif isinstance(row, End):
                attempt.end = row
        rows: list[Step | Span] = [*attempt.steps, *attempt.spans]
        attempt.length = max((row.end or 0.0 for row in rows), default=0.0)
        return attempt

    def ran_beside(self, other: Attempt) -> bool:
        """Then neither resumed the other, whatever their numbers say."""
        ours, theirs = self.header, other.header
        if (ours.host, ours.process) == (theirs.host, theirs.process):
            return False
        return (
            self.origin < other.origin + other.length and other.origin < self.origin + self.length
        )

    def give_way(self, later: Attempt) -> int:
        """Drop the steps that `later` took again, with their phases, and say how many."""
        repeated = {step.step for step in later.steps}
        lost = [step for step in self.steps if step.step in repeated]
        self.steps = [step for step in self.steps if step.step not in repeated]
        timed = [step for step in lost if step.end is not None]
        self.spans = [span for span in self.spans if not _is_part_of(span, timed)]
        return len(lost)


def _is_part_of(span: Span, steps: Sequence[Step]) -> bool:
    """Whether a phase counted in these steps alone."""
    if span.pause or span.timer or span.resting or not steps:
        return False
    last = bisect.bisect_left(steps, span.end, key=lambda step: step.end or 0.0)
    if last == len(steps) or span.start < (steps[0].start or 0.0):
        return False
    return names.user_phase(span.name) in (steps[last].user_phases or ())


def read_attempts(files: Sequence[RecordFile]) -> tuple[list[Attempt], list[str]]:
    """The attempts by rank and number, and all that a reader of them should know."""
    attempts, notes = [], []
    for file in files:
        if file.header is None:
            notes.append(f"{file.path.name} is left out: it ends before its header does.")
            continue
        attempts.append(Attempt.read(file, file.header))
        if file.torn_line is not None:
            notes.append(f"{file.path.name} ends in the middle of line {file.torn_line}, left out.")
    attempts.sort(key=lambda attempt: (attempt.header.rank, attempt.header.attempt))
    if missing := missing_ranks(attempts):
        notes.append(f"no file was read for {_ranks(missing)}, so nobody is named as waited for.")
    said: dict[str, list[int]] = {}
    for rank, group in itertools.groupby(attempts, key=lambda attempt: attempt.header.rank):
        for text in dict.fromkeys(_settle(list(group))):
            said.setdefault(text, []).append(rank)
    everyone = len({attempt.header.rank for attempt in attempts})
    for text, ranks in said.items():
        notes.append(text if len(ranks) == everyone else f"{_ranks(ranks)}: {text}")
    return attempts, notes


def missing_ranks(attempts: Sequence[Attempt]) -> list[int]:
    size = max((attempt.header.world_size for attempt in attempts), default=0)
    return sorted(set(range(size)) - {attempt.header.rank for attempt in attempts})


def _settle(attempts: Sequence[Attempt]) -> Iterator[str]:
    """Let one rank's later attempts win, and yield its notes."""
    for index, attempt in enumerate(attempts):
        number = attempt.header.attempt
        for later in attempts[index + 1 :]:
            if attempt.ran_beside(later):
                yield "several processes wrote as the same rank at once. All their rows are kept."
            elif lost := attempt.give_way(later):
                yield (
                    f"attempt {later.header.attempt} replaces {lost:,} of the steps of attempt "
                    f"{number}."
                )
        if attempt.end is None:
            yield f"attempt {number} has no end: it was killed, or is still running."
        elif not attempt.end.completed:
            yield f"attempt {number} ended with an exception."
        yield from attempt.remarks


def _ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_SHOWN:,} more" if len(ranks) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}{more}"
