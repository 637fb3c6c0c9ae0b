"""Metrics as TensorBoard scalars, with neither torch nor TensorFlow."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path

from steptally.loggers.base import Writer, prefixed, require
from steptally.rows import LogEntry


@dataclass(frozen=True)
class TensorBoard:
    """Writes an event file in `folder`; by default, in the run's folder."""

    folder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        require("tensorboard", "tensorboard")

    def open_writer(self, folder: Path) -> Writer:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        events = EventFileWriter(os.path.expanduser(folder if self.folder is None else self.folder))

        def write(entry: LogEntry) -> None:
            event = Event(wall_time=time.time(), step=entry.axis)
            for name, value in prefixed(entry).items():
                event.summary.value.add(tag=name, simple_value=value)
            events.add_event(event)
            events.flush()

        return Writer(write, lambda completed: events.close())
