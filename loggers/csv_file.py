"""Metrics in a CSV file: a row for each logging step, and a column for each name."""

from __future__ import annotations

import csv
import os
from dataclasses import dataclass
from pathlib import Path

from steptally.loggers.base import Writer, prefixed
from steptally.rows import LogEntry

_STEP = "step"


@dataclass(frozen=True)
class CSV:
    """Appends to `path`: a file, or a folder for `metrics.csv`. By default, the run's folder."""

    path: str | os.PathLike[str] | None = None

    def open_writer(self, folder: Path) -> Writer:
        path = folder if self.path is None else Path(self.path).expanduser()
        if self.path is None or not (path.is_file() or path.suffix.lower() == ".csv"):
            path /= "metrics.csv"
        return Writer(_Table(path).append)


class _Table:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path.resolve()
        self._tidy = False  #: the file is known to end with a whole line
        self._read_columns()

    def _read_columns(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            columns = next((row for row in csv.reader(file) if row), [])
        if columns and _STEP not in columns:
            raise ValueError(
                f"{self._path} exists, and is not a comma-separated UTF-8 table with a {_STEP!r} "
                "column. Pass another path."
            )
        return columns

    def append(self, entry: LogEntry) -> None:
        row = {_STEP: entry.axis, **prefixed(entry)}
        columns = self._read_columns()  # each time, since another run may share the file
        new = [name for name in row if name not in columns]
        if new or not self._tidy:
            self._rewrite(columns := [*columns, *new])
        self._tidy = False
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow([row.get(name, "") for name in columns])
        self._tidy = True

    def _rewrite(self, columns: list[str]) -> None:
        """Rewrite the header through a temporary file, so a kill or a full disk loses no row."""
        self._path.touch()
        draft = self._path.with_name(f"{self._path.name}.new")
        with (
            self._path.open(newline="", encoding="utf-8-sig", errors="surrogateescape") as old,
            draft.open("w", newline="", encoding="utf-8", errors="surrogateescape") as new,
        ):
            rows = (row for row in csv.reader(old) if row)
            next(rows, None)
            writer = csv.writer(new)
            writer.writerow(columns)
            writer.writerows(row + [""] * (len(columns) - len(row)) for row in rows)
        draft.replace(self._path)
