"""Streams one file of a run record. docs/record.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from steptally.analysis.errors import AnalysisError
from steptally.analysis.runs.fields import Mismatch, Shape
from steptally.record import FORMAT_VERSION, KINDS
from steptally.rows import Row


class Header(NamedTuple):
    """A file's first line."""

    run: str
    attempt: int
    host: str
    process: int
    rank: int
    world_size: int
    wall_time: float
    thread: str | None = None
    steptally: str | None = None
    setup: Mapping[str, Any] | None = None


_HEADER = Shape(Header)
_SHAPES: dict[str, Shape[Row]] = {kind: Shape(row_type) for row_type, kind in KINDS.items()}
_decode = json.JSONDecoder().decode


class RecordFile:
    """Reads the header at once, and each row only as it is asked for.

    `header` is None if the process was killed before it had written one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.torn_line: int | None = None  #: known once the rows have been read to the end
        self.header: Header | None = None
        for number, line in self._lines():
            self.header = self._header(number, line)
            break

    def rows(self) -> Iterator[Row]:
        """The rows after the header. A kind that this release does not know is passed over."""
        lines = self._lines()
        next(lines, None)
        for number, line in lines:
            if (shape := _SHAPES.get(line["kind"])) is not None:
                try:
                    yield shape(line)
                except Mismatch as error:
                    raise self._corrupt(number, str(error)) from None
            elif line["kind"] == "header":
                raise AnalysisError(
                    f"{self.path}, line {number}, is a second header, so files have been joined. "
                    "Keep each in a file of its own, and pass their folder."
                )

    def _lines(self) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            # Bad bytes are let through, so that they are reported with their line.
            with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                for number, text in enumerate(file, 1):
                    if (line := self._parse(number, text)) is not None:
                        yield number, line
        except OSError as error:
            raise AnalysisError(f"{self.path} cannot be read: {error.strerror}.") from None

    def _parse(self, number: int, text: str) -> dict[str, Any] | None:
        try:
            if not text.isascii():
                text.encode()
            line = _decode(text)
        except (ValueError, RecursionError):
            if text.isspace():
                return None
            # Every whole line has its line break, so only the last can lack one.
            if not text.endswith("\n") and (self.header is not None or text.startswith("{")):
                self.torn_line = number
                return None
            raise self._corrupt(number, "it is not JSON in UTF-8") from None
        if type(line) is not dict or type(line.get("kind")) is not str:
            raise self._corrupt(number, "it has no kind")
        return line

    def _header(self, number: int, line: dict[str, Any]) -> Header:
        if line["kind"] != "header" or type(version := line.get("format")) is not int:
            raise self._corrupt(number, "it is not a header")
        if version > FORMAT_VERSION:
            raise AnalysisError(
                f"{self.path} is in format {version}, and this steptally reads up to format "
                f"{FORMAT_VERSION}. Upgrade steptally."
            )
        try:
            return _HEADER(line)
        except Mismatch as error:
            raise self._corrupt(number, str(error)) from None

    def _corrupt(self, number: int, why: str) -> AnalysisError:
        if self.header is None:
            return AnalysisError(
                f"{self.path}, line {number}, does not begin a run record: {why}. Pass a run's "
                "folder, or a file as steptally wrote it, such as rank0-attempt1.jsonl."
            )
        return AnalysisError(
            f"{self.path}, line {number}, is corrupt: {why}. Copy the file again, or delete that "
            "line to read the rest."
        )
