"""Parses the numbers in a table. "1,234" is ambiguous, so the whole file decides how to read it."""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple

from steptally.analysis.errors import AnalysisError

DecimalMark = Literal["point", "comma"]

_MISSING = {"", "n/a", "na", "#n/a", "nan", "-nan", "-", "none", "null"}
_SECONDS = {
    prefix + ending: scale
    for prefix, scale in {"n": 1e-9, "u": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "": 1.0}.items()
    for ending in ("s", "sec", "second", "seconds")
}
_SPACED_GROUP = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_WITH_POINT = re.compile(
    r"[+-]?(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?|(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?)"
)
_SWAP = str.maketrans(",.", ".,")
#: ncu builds a percentage from several replays of a launch, so it can come out a little over 100.
_HIGHEST_PERCENT = 110


class Cell(NamedTuple):
    text: str
    unit: str
    line: int


def readings(text: str) -> dict[DecimalMark, float]:
    """Return the value of `text` under each decimal mark that makes it a number."""
    plain = _SPACED_GROUP.sub("", text.removesuffix("%").rstrip())
    spellings: dict[DecimalMark, str] = {"point": plain, "comma": plain.translate(_SWAP)}
    return {
        mark: float(spelling.replace(",", ""))
        for mark, spelling in spellings.items()
        if _WITH_POINT.fullmatch(spelling)
    }


class Numbers:
    """Infers one file's decimal mark. Pass it every cell first, and ask for values after."""

    def __init__(self, mark: DecimalMark | None) -> None:
        self._given = mark
        self._needed: dict[DecimalMark, Cell] = {}
        self._others: set[DecimalMark] = set()
        self.comma_separated = False
        self.impossible: list[Cell] = []

    def keep(self, text: str, unit: str, line: int) -> Cell | None:
        """Register a cell whose value will be needed. Returns None if it is blank."""
        if text.casefold() in _MISSING:
            return None
        cell = Cell(text, unit, line)
        found = readings(text)
        if unit == "%" and len(found) == 2:
            found = {mark: value for mark, value in found.items() if value <= _HIGHEST_PERCENT}
        if len(found) == 1:
            self._needed.setdefault(next(iter(found)), cell)
        return cell

    def notice(self, text: str) -> None:
        """Register any other number, which decides the mark if the needed cells do not."""
        if not self._needed and len(found := readings(text)) == 1:
            self._others.update(found)

    def _mark(self, cell: Cell) -> DecimalMark | None:
        if self._given:
            return self._given
        if len(self._needed) == 2:
            point, comma = self._needed["point"], self._needed["comma"]
            raise AnalysisError(
                f"mixes two ways to write numbers: {point.text!r} in line {point.line} and "
                f"{comma.text!r} in line {comma.line}. Pass the file as the tool wrote it."
            )
        marks = set(self._needed) or self._others
        if len(marks) == 1:
            return next(iter(marks))
        # What nearly every program writes. Those that write decimal commas use semicolons.
        return "point" if self.comma_separated and not marks and "," not in cell.text else None

    def value(self, cell: Cell) -> float:
        found, mark = readings(cell.text), self._mark(cell)
        values = {value for reading, value in found.items() if mark in (None, reading)}
        if len(values) == 2:
            raise AnalysisError(
                f"has {cell.text!r} in line {cell.line}, which is ambiguous: {min(values):g} or "
                f"{max(values):g}. No other number in it tells. Pass --decimal point or "
                "--decimal comma."
            )
        if not values or not 0 <= (value := values.pop()) < 1e30:
            raise AnalysisError(
                f"has {cell.text!r} in line {cell.line}, where a number of 0 or more belongs. "
                "Correct it, or pass the file as the tool wrote it."
            )
        return math.fabs(value)

    def seconds(self, cell: Cell | None) -> float | None:
        if cell is None:
            return None
        if (scale := _SECONDS.get(cell.unit.casefold())) is None:
            unit = f"the unit {cell.unit!r}" if cell.unit else "no unit"
            raise AnalysisError(
                f"has a time with {unit} in line {cell.line}. It needs ns, us, ms or s: pass the "
                "file as the tool wrote it, with its units."
            )
        return self.value(cell) * scale

    def ratio(self, cell: Cell | None) -> float | None:
        if cell is None:
            return None
        if (percent := self.value(cell)) > _HIGHEST_PERCENT:
            self.impossible.append(cell)
            return None
        return min(percent / 100, 1.0)
