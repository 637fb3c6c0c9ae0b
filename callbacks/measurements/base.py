"""The contract of a measurement, and the one kind of average that they all use."""

from __future__ import annotations

from typing import Protocol

from steptally.rows import Row, Step


class Measurement(Protocol):
    def add(self, row: Row) -> None:
        """Take the next row. Memory must not grow with their number."""

    def metrics(self, whole_run: bool) -> dict[str, float]:
        """The metrics of the whole attempt, or of the rows since `next_window`."""

    def next_window(self) -> None:
        """The window has been logged."""

    def notes(self) -> list[str]:
        """Why a metric of the whole attempt is absent."""


def ordinary_time(step: Step) -> float | None:
    """The step's time, if it belongs in averages."""
    return None if step.flags else step.time


class Ratio:
    """A total over a total, for the whole attempt and for the current window."""

    def __init__(self) -> None:
        self.top = self.bottom = self._window_top = self._window_bottom = 0.0

    def add(self, top: float, bottom: float = 1.0) -> None:
        self.top += top
        self.bottom += bottom
        self._window_top += top
        self._window_bottom += bottom

    def value(self, whole_run: bool) -> float | None:
        if whole_run:
            return self.top / self.bottom if self.bottom else None
        return self._window_top / self._window_bottom if self._window_bottom else None

    def next_window(self) -> None:
        self._window_top = self._window_bottom = 0.0


def known(metrics: dict[str, float | None]) -> dict[str, float]:
    """Unknown is absent."""
    return {name: value for name, value in metrics.items() if value is not None}
