"""Streams one file of a run record. docs/reference/record.md describes the format."""

from __future__ import annotations

import codecs
import contextlib
import copy
import itertools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from steptally.analysis.errors import AnalysisError
from steptally.analysis.runs import decoding
from steptally.record import FORMAT_VERSION
from steptally.rows import Header, Row

LONGEST_LINE = 16 * 2**20
MOST_RANKS = 2**20
_CHUNK = 2**17
_BREAKS = (b"\n", b"\r")
_looks_plain = operator.methodcaller("startswith", decoding.PLAIN)


class RecordFile:
    """A reader of one file. It reads the header at once, and the rows on demand.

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
        """Return a reader of about the last `size` bytes, which skips unreadable lines."""
        reader = copy.copy(self)
        with self._opened() as file:
            start = max(self._offset, file.seek(0, 2) - size)
        vars(reader).update(_offset=start, _lenient=True)
        return reader

    def rows(self) -> Iterator[Row]:
        """Yield the rows after the header, skipping kinds that this release does not know."""
        return itertools.chain.from_iterable(self.row_lists())

    def row_lists(self) -> Iterator[list[Row]]:
        """Yield the same rows as `rows`, in lists."""
        self.torn_line = None
        for chunk in self._chunks():
            if (rows := self._read_plain(chunk)) is None:
                rows = []
                for _, alike in itertools.groupby(chunk.splitlines(True), _looks_plain):
                    lines = list(alike)
                    plain = self._read_plain(b"".join(lines))
                    rows += plain or [row for text in lines for row in self._read_line(text)]
            yield rows

    def _read_plain(self, lines: bytes) -> list[Row] | None:
        count = lines.count(b"\n")
        if not (rows := decoding.read_plain(lines, count)):
            return None
        self._offset += len(lines)
        self._line += count
        return rows

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise AnalysisError(f"{self.path} cannot be read: {error.strerror or error}.") from None

    def _chunks(self, size: int = _CHUNK) -> Iterator[bytes]:
        """Yield blocks of whole lines, and then any unfinished last line."""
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

    def _advance(self, text: bytes) -> None:
        self._offset += len(text)
        self._line += text.endswith(_BREAKS)

    def _read_line(self, text: bytes) -> list[Row]:
        rows = decoding.read_plain(text, 1)
        try:
            if rows is None and not text.isspace():
                if (line := decoding.parse(text))["kind"] == "header" and not self._lenient:
                    raise AnalysisError(
                        f"{self.path}, line {self._line}, is a second header, so files have been "
                        "joined. Keep each in a file of its own, and pass their folder."
                    )
                rows = decoding.read_parsed(line)
        except (decoding.NotJson, decoding.Mismatch) as error:
            # Every whole line has its line break, so only the last can lack one.
            if isinstance(error, decoding.NotJson) and not text.endswith(_BREAKS):
                self.torn_line = self._line
                return []
            if not self._lenient:
                raise self._corrupt(self._line, str(error)) from None
        self._advance(text)
        return rows or []

    def _read_header(self) -> None:
        for text in (line for chunk in self._chunks(2**12) for line in chunk.splitlines(True)):
            if (bare := text.removeprefix(codecs.BOM_UTF8)).strip():
                try:
                    self.header = self._as_header(decoding.parse(bare))
                except (decoding.NotJson, decoding.Mismatch) as error:
                    cut = bare.startswith(b"{") and not bare.endswith(_BREAKS)
                    if not (cut and isinstance(error, decoding.NotJson)):
                        raise self._corrupt(self._line, str(error)) from None
                self._advance(text)
                return
            self._advance(text)

    def _as_header(self, line: dict[str, Any]) -> Header:
        if line["kind"] != "header" or type(version := line.get("format")) is not int:
            raise decoding.Mismatch("it is not a header")
        if version > FORMAT_VERSION:
            raise AnalysisError(
                f"{self.path} is in format {version}, and this steptally reads up to format "
                f"{FORMAT_VERSION}. Upgrade steptally."
            )
        header = decoding.convert(line, Header)
        if not (0 <= header.rank < MOST_RANKS and header.world_size <= MOST_RANKS):
            raise decoding.Mismatch(f"its ranks are beyond the limit of {MOST_RANKS:,}")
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
