"""Medians with their spread, and the table that they are printed in."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Spread(NamedTuple):
    """The median of the rounds, between its quartiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        return cls(*statistics.quantiles(values, n=4, method="inclusive"))

    def text(self, form: str, unit: str = "", scale: float = 1) -> str:
        low, median, high = (format(value * scale, form) for value in self)
        return f"{median}{unit} ({low} to {high})"


def paired(
    combine: Callable[[float, float], float], first: Sequence[float], second: Sequence[float]
) -> list[float]:
    """Round by round, so that what slowed both drops out."""
    return [combine(a, b) for a, b in zip(first, second, strict=True)]


def added(times: Sequence[float], bare: Sequence[float]) -> list[float]:
    return paired(operator.sub, times, bare)


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> Spread:
    return Spread.of(paired(operator.truediv, tops, bottoms))


class Row(NamedTuple):
    case: str
    result: str
    target: str = ""
    met: bool | None = None  #: None for a figure with no target

    def line(self) -> str:
        verdict = {True: "met", False: "**missed**", None: ""}[self.met]
        return f"| {self.case} | {self.result} | {self.target} | {verdict} |"


HEAD = "| Case | Result | Target | |\n|---|---|---|---|"


def at_most(case: str, found: Spread, limit: float) -> Row:
    return Row(case, found.text(".2f"), f"at most {limit:.2g}", found.median <= limit)


def at_least(case: str, found: Spread, limit: float) -> Row:
    return Row(case, found.text(".3f"), f"at least {limit}", found.median >= limit)


def within_a_hundredth(case: str, ours: float, known: float) -> Row:
    result = f"{ours * 1e3:.3f} ms for {known * 1e3:.3f} ms ({ours / known - 1:+.2%})"
    return Row(case, result, "within 1%", abs(ours / known - 1) <= 0.01)
