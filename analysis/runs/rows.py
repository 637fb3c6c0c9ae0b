"""Streams one file of a run record. docs/record.md describes the format."""

from __future__ import annotations

import codecs
import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from steptally.analysis.errors import AnalysisError
from steptally.analysis.runs import fields
from steptally.record import FORMAT_VERSION
from steptally.rows import Row

LONGEST_LINE = 16 * 2**20
MOST_RANKS = 2**20
_CHUNK = 2**17
_BREAKS = (b"\n", b"\r")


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


_HEADER = fields.Shape(Header, "header")


class RecordFile:
    """Reads the header at once, and each row only as it is asked for.

    Reading goes on from where it stopped, so a file can be followed as it grows. `header` is None
    if the process was killed before it had written one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.torn_line: int | None = None  #: known once the rows have been read to the end
        self.header: Header | None = None
        self._offset = 0
        self._line = 1  #: the number of the line at that offset
        self._lenient = False
        self._read_header()

    def tail(self, size: int) -> RecordFile:
        """A reader of about the last `size` bytes. It passes over lines that it cannot read."""
        reader = copy.copy(self)
        with self._opened() as file:
            start = max(self._offset, file.seek(0, 2) - size)
        vars(reader).update(_offset=start, _lenient=True)
        return reader

    def rows(self) -> Iterator[Row]:
        """The rows after the header. A kind that this release does not know is passed over."""
        for structs in self.structs():
            yield from map(fields.as_row, structs)

    def structs(self) -> Iterator[list[Any]]:
        """The same, many at a time, and as `fields` reads them."""
        self.torn_line = None
        for chunk in self._chunks():
            count = chunk.count(b"\n")
            if (structs := fields.read_plain(chunk, count)) is not None:
                self._offset += len(chunk)
                self._line += count
            else:
                structs = [x for text in chunk.splitlines(True) for x in self._read_line(text)]
            yield structs

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise AnalysisError(f"{self.path} cannot be read: {error.strerror or error}.") from None

    def _chunks(self, size: int = _CHUNK) -> Iterator[bytes]:
        """Whole lines, and last whatever follows them."""
        with self._opened() as file:
            file.seek(self._offset)
            rest = b""
            while more := file.read(max(size, len(rest))):
                data = rest + more
                end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
                if len(data) > LONGEST_LINE and len(data.splitlines()[0]) > LONGEST_LINE:
                    if self._lenient:
                        return
                    limit = f"{LONGEST_LINE // 2**20} MiB"
                    raise self._corrupt(self._line, f"it is longer than the limit of {limit}")
                if end:
                    yield data[:end]
                rest = data[end:]
            if rest:
                yield rest

    def _pass(self, text: bytes) -> None:
        self._offset += len(text)
        self._line += text.endswith(_BREAKS)

    def _read_line(self, text: bytes) -> list[Any]:
        structs = fields.read_plain(text, 1)
        try:
            if structs is None and not text.isspace():
                if (line := fields.parse(text))["kind"] == "header" and not self._lenient:
                    raise AnalysisError(
                        f"{self.path}, line {self._line}, is a second header, so files have been "
                        "joined. Keep each in a file of its own, and pass their folder."
                    )
                structs = fields.read_parsed(line)
        except (fields.NotJson, fields.Mismatch) as error:
            # Every whole line has its line break, so only the last can lack one.
            if isinstance(error, fields.NotJson) and not text.endswith(_BREAKS):
                self.torn_line = self._line
                return []
            if not self._lenient:
                raise self._corrupt(self._line, str(error)) from None
        self._pass(text)
        return structs or []

    def _read_header(self) -> None:
        for text in (line for chunk in self._chunks(2**12) for line in chunk.splitlines(True)):
            if (bare := text.removeprefix(codecs.BOM_UTF8)).strip():
                try:
                    self.header = self._as_header(fields.parse(bare))
                except (fields.NotJson, fields.Mismatch) as error:
                    cut = bare.startswith(b"{") and not bare.endswith(_BREAKS)
                    if not (cut and isinstance(error, fields.NotJson)):
                        raise self._corrupt(self._line, str(error)) from None
                self._pass(text)
                return
            self._pass(text)

    def _as_header(self, line: dict[str, Any]) -> Header:
        if line["kind"] != "header" or type(version := line.get("format")) is not int:
            raise fields.Mismatch("it is not a header")
        if version > FORMAT_VERSION:
            raise AnalysisError(
                f"{self.path} is in format {version}, and this steptally reads up to format "
                f"{FORMAT_VERSION}. Upgrade steptally."
            )
        header = _HEADER.row(_HEADER.convert(line))
        if not (0 <= header.rank < MOST_RANKS and header.world_size <= MOST_RANKS):
            raise fields.Mismatch(f"its ranks are beyond the limit of {MOST_RANKS:,}")
        return header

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
