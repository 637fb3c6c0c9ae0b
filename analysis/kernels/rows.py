"""Finds the tables in a text that also holds a tool's messages and a program's output."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from steptally.analysis.errors import AnalysisError

Form = Literal["long", "raw", "nsys", "joined"]

#: The default of `nsys stats`: columns lined up with spaces.
_ALIGNED = "  "
_DELIMITERS = (",", ";", "\t", "|", _ALIGNED)
_MAY_BE_HEADER = re.compile(r"kernel name|total time|nsys_time_ms", re.IGNORECASE)
_MESSAGE = re.compile(r"==(?:PROF|WARNING|ERROR)==|SKIPPED:|Processing \[|\*\* ")
#: One of these heads every report of `nsys stats`, which prints several in a row.
_OTHER_HEADER = {"Name", "Operation", "Range", "Count"}
_MOST_MESSAGES = 50


@dataclass(frozen=True, eq=False)
class TableHeader:
    form: Form
    #: The labels, in lower case.
    columns: list[str]
    delimiter: str

    def find(self, *names: str) -> int | None:
        return next((self.columns.index(name) for name in names if name in self.columns), None)


@dataclass(frozen=True)
class TableRow:
    header: TableHeader
    cells: list[str]
    line: int
    #: The line ends inside its last cell's quotes.
    unclosed: bool

    def __getitem__(self, column: int | None) -> str:
        """The cell, or "" for one that is not there: ncu's rows can be shorter than the header."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    def check(self) -> None:
        """Raise unless the cells line up with the header. For rows whose values will be used."""
        if self.unclosed:
            raise AnalysisError(
                f"is cut short in line {self.line}, or has a line break inside a quoted cell "
                "there. Export it again."
            )
        if any(self.cells[len(self.header.columns) :]):
            raise AnalysisError(
                f"has {len(self.cells)} cells in line {self.line}, under a header of "
                f"{len(self.header.columns)}. Put quotes around each name or number that holds "
                f"{self.header.delimiter!r}."
            )


def _split(text: str, delimiter: str) -> list[str]:
    if delimiter == _ALIGNED:
        return re.split(r" {2,}", text.strip())
    # A line at a time, so that a stray quote in a program's output cannot swallow the table.
    reader = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _form(columns: list[str]) -> Form | None:
    names = set(columns)
    if "nsys_time_ms" in names:
        return "joined"
    if {"kernel name", "metric name", "average"} <= names:
        raise AnalysisError(
            "has ncu's averages, which give a short launch the weight of a long one. Export it "
            "without --print-summary."
        )
    if {"kernel name", "metric name", "metric value"} <= names:
        return "long"
    if any(name.startswith("total time") for name in names):
        # API calls, NVTX ranges and memory copies have summaries of the same shape.
        of_kernels = "name" in names or {"category", "operation"} <= names
        return "nsys" if of_kernels and not names & {"num calls", "calls"} else None
    if "kernel name" in names and ("id" in names or any("__" in name for name in names)):
        return "raw"
    return None


def _header(text: str) -> TableHeader | None:
    if not _MAY_BE_HEADER.search(text) or len(text) > csv.field_size_limit():
        return None
    for delimiter in _DELIMITERS:
        columns = [cell.casefold() for cell in _split(text, delimiter)]
        while columns and not columns[-1]:
            columns.pop()
        if len(columns) > 1 and (form := _form(columns)):
            return TableHeader(form, columns, delimiter)
    return None


def table_rows(lines: Iterable[str], messages: list[str]) -> Iterator[TableRow]:
    """Yield each row below a known header. The tools' errors are added to `messages`."""
    header = None
    for number, line in enumerate(lines, 1):
        # Files that were joined with `cat` have a BOM at each seam.
        text = line.lstrip("\ufeff").replace("\0", "\ufffd")
        if _MESSAGE.match(text.lstrip(' "')) or "==ERROR==" in text:
            message = text.strip(' \t",;')
            if not message.startswith(("==PROF==", "Processing", "**")):
                if message not in messages and len(messages) < _MOST_MESSAGES:
                    messages.append(message)
            elif header and header.form == "nsys":
                header = None
        elif found := _header(text):
            header = found
        elif header and text.strip(" \t,;|+-"):
            try:
                cells = _split(text, header.delimiter)
            except csv.Error as error:
                raise AnalysisError(f"cannot be read in line {number}: {error}.") from None
            if header.form == "nsys" and _OTHER_HEADER.intersection(cells):
                header = None
                continue
            if header.delimiter == _ALIGNED:
                # A grid's sizes are spaced out within their column. The name is always last.
                del cells[len(header.columns) - 1 : -1]
            yield TableRow(header, cells, number, unclosed=text.count('"') % 2 == 1)
