"""Finds slow ranks at the end of training, from a bounded tail of each rank's file."""

from __future__ import annotations

import time
from pathlib import Path

from steptally.analysis.runs.column_builders import StepColumnBuilder
from steptally.analysis.runs.record_file import RecordFile
from steptally.analysis.runs.waiting import lag
from steptally.callbacks.findings.ranks import Lag
from steptally.record import file_name
from steptally.rows import End, Step

_MOST_BYTES = 32 * 2**20  #: over all ranks
#: Ranks end together, but each writes its last rows only then.
_PATIENCE_SECONDS = 0.5


def recent_lag(folder: Path, attempt: int, world_size: int) -> Lag | None:
    """Return the slow ranks, or None if there are none or another rank's file is not here."""
    paths = [folder / file_name(rank, attempt) for rank in range(world_size)]
    if not all(path.exists() for path in paths):
        return None
    deadline = time.monotonic() + _PATIENCE_SECONDS
    processes = []
    for file in map(RecordFile, paths):
        if file.header is None:
            return None
        while time.monotonic() < deadline and not _has_ended(file):
            time.sleep(0.02)
        columns = StepColumnBuilder()
        for rows in file.tail(_MOST_BYTES // world_size).row_lists():
            columns.add([row for row in rows if type(row) is Step])
        processes.append((file.header, columns.columns()))
    return lag(processes)


def _has_ended(file: RecordFile) -> bool:
    return any(isinstance(row, End) for row in file.tail(2**10).rows())
