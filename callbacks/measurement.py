"""The contract of a measurement, and the averages that they all use."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Protocol

from steptally.rows import Row, Step


class Measurement(Protocol):
    def add(self, row: Row) -> None:
        """Take the next row that is no step. Memory must not grow with their number."""

    def add_steps(self, steps: Sequence[Step], ordinary: Sequence[Step]) -> None:
        """Take the next steps, at least one. `ordinary` are those that belong in averages.

        They come many at a time, which is several times quicker. How many must not matter.
        """

    def metrics(self, whole_run: bool) -> dict[str, float]:
        """The metrics of the whole attempt, or of the rows since `next_window`."""

    def next_window(self) -> None:
        """The window has been logged."""

    def notes(self) -> list[str]:
        """Give the reason for each metric of the whole attempt that is absent."""


def ordinary_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the steps that belong in averages: those with a time and no flag."""
    return [step for step in steps if not step.flags and step.time is not None]


def times(steps: Sequence[Step]) -> list[float]:
    return [step.time or 0.0 for step in steps]


def added(total: float, more: Sequence[float]) -> float:
    """Add one by one, unlike `sum`, so that no digit depends on how steps are grouped."""
    return reduce(operator.add, more, total)


class Ratio:
    """A total over a total, for the whole attempt and for the current window."""

    def __init__(self) -> None:
        self.top = self.bottom = self._window_top = self._window_bottom = 0.0

    def add(self, tops: Sequence[float], bottoms: Sequence[float] | None = None) -> None:
        """Add to both totals. With no bottoms, the ratio is the mean of the tops."""
        self.top = added(self.top, tops)
        self.bottom = self.bottom + len(tops) if bottoms is None else added(self.bottom, bottoms)
        self._window_top += sum(tops)
        self._window_bottom += len(tops) if bottoms is None else sum(bottoms)

    def value(self, whole_run: bool) -> float | None:
        if whole_run:
            return self.top / self.bottom if self.bottom else None
        return self._window_top / self._window_bottom if self._window_bottom else None

    def next_window(self) -> None:
        self._window_top = self._window_bottom = 0.0


def _by_name(parts: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    if parts and len(set(map(len, parts))) == 1:
        with contextlib.suppress(KeyError):  # usually all have the same names, and this is quicker
            return {name: list(map(operator.itemgetter(name), parts)) for name in parts[0]}
    by_name: dict[str, list[float]] = {}
    for amounts in parts:
        for name, amount in amounts.items():
            by_name.setdefault(name, []).append(amount)
    return by_name


class MeanParts:
    """The mean of each named part. One that only some steps have is still a mean over all."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self._logged: dict[str, float] = {}
        self._steps = self._logged_steps = 0

    def add(self, steps: int, parts: Sequence[Mapping[str, float] | None]) -> None:
        """The parts of this many steps."""
        self._steps += steps
        totals = self._totals
        for name, amounts in _by_name(list(filter(None, parts))).items():
            totals[name] = added(totals.get(name, 0.0), amounts)

    def values(self, whole_run: bool) -> dict[str, float]:
        logged = {} if whole_run else self._logged
        if not (steps := self._steps - (0 if whole_run else self._logged_steps)):
            return {}
        return {name: (sum_ - logged.get(name, 0.0)) / steps for name, sum_ in self._totals.items()}

    def next_window(self) -> None:
        self._logged, self._logged_steps = dict(self._totals), self._steps


def known(metrics: dict[str, float | None]) -> dict[str, float]:
    """Leave out the metrics whose value is unknown."""
    return {name: value for name, value in metrics.items() if value is not None}
