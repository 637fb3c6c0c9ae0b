"""Writes one rank's file of the run record. docs/record.md describes the format."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steptally import __version__
from steptally.appender import Appender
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
                self._file = Appender(self.folder / file_name(rank, attempt))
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
        self._quick_line = _quick_encoder()
        self._file.add(f"{_encode(header)}\n".encode())

    def write(self, row: Row) -> None:
        line = self._quick_line(row) if isinstance(row, Step) else None
        self._file.add((line or _line(row)) + b"\n")

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _line(row: Row) -> bytes:
    fields = dataclasses.asdict(row) if isinstance(row, ParamCount) else row._asdict()
    line = {"kind": KINDS[type(row)]}
    line.update({name: value for name, value in fields.items() if value is not None})
    if not isinstance(row, Step):
        line.setdefault("thread", threading.current_thread().name)
    try:
        return _encode(line).encode()
    except ValueError:
        return _encode(spell_non_finite(line)).encode()


@functools.cache
def _quick_encoder() -> Callable[[Step], bytes | None]:
    """Ten times quicker than `json`, to which it leaves any step that it would spell otherwise."""
    import msgspec

    fields = [(name, Any, None) for name in Step._fields]
    shape = msgspec.defstruct("step", fields, omit_defaults=True, tag_field="kind", tag=KINDS[Step])
    encode = msgspec.json.Encoder().encode

    def quick_line(step: Step) -> bytes | None:
        try:
            line = encode(shape(*step))
        except (TypeError, ValueError):
            return None
        return line if line.isascii() and b"null" not in line else None  # null is its NaN

    return quick_line


def spell_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are stored as the text that `float()` reads back."""
    if isinstance(value, Mapping):
        return {name: spell_non_finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
