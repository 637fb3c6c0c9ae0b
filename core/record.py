"""Writes one rank's file of the run record. docs/record.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steptally import __version__
from steptally.counts import ParamCount
from steptally.rows import Compilation, DevicePeak, End, Note, Row, Span, Stall, Start, Step

FORMAT_VERSION = 1
#: In a log folder. Not "steptally": that may be the script's folder, where it could be imported.
RUNS_FOLDER = "steptally-runs"
KINDS: dict[type, str] = {
    Start: "start",
    Step: "step",
    Span: "span",
    ParamCount: "weights",
    Compilation: "compile",
    DevicePeak: "peak",
    Stall: "stall",
    Note: "note",
    End: "end",
}
_FLUSH_SECONDS = 1.0
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def new_run_id() -> str:
    """Sorts by time, and leaves Python's global random state alone."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def file_name(rank: int, attempt: int) -> str:
    return f"rank{rank}-attempt{attempt}.jsonl"


class RecordWriter:
    """Appends rows to a new file in `folder`. It never opens a file that already exists."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        run: str,
        *,
        attempt: int = 1,
        rank: int = 0,
        world_size: int = 1,
        setup: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder = Path(folder).expanduser()
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                # Unbuffered: a forked worker must not inherit lines and write them again.
                self._file = (self.folder / file_name(rank, attempt)).open("xb", 0)
                break
            except FileExistsError:
                attempt += 1
        self.attempt = attempt
        header = {
            "kind": "header",
            "format": FORMAT_VERSION,
            "steptally": __version__,
            "run": run,
            "attempt": attempt,
            "host": socket.gethostname(),
            "process": os.getpid(),
            "thread": threading.current_thread().name,
            "rank": rank,
            "world_size": world_size,
            "wall_time": time.time(),
            "setup": dict(setup or {}),
        }
        self._lines = [_encode(header)]
        self._flush_at = 0.0
        self.flush()

    def write(self, row: Row) -> None:
        fields = dataclasses.asdict(row) if isinstance(row, ParamCount) else row._asdict()
        line = {"kind": KINDS[type(row)]}
        line.update({name: value for name, value in fields.items() if value is not None})
        if not isinstance(row, Step):
            line.setdefault("thread", threading.current_thread().name)
        try:
            self._lines.append(_encode(line))
        except ValueError:
            self._lines.append(_encode(spell_non_finite(line)))
        if time.monotonic() >= self._flush_at:
            self.flush()

    def flush(self) -> None:
        data = "".join(f"{line}\n" for line in self._lines).encode()
        self._lines.clear()
        while data:
            data = data[self._file.write(data) :]
        self._flush_at = time.monotonic() + _FLUSH_SECONDS

    def close(self) -> None:
        with self._file:
            self.flush()


def spell_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are stored as the text that `float()` reads back."""
    if isinstance(value, Mapping):
        return {name: spell_non_finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
