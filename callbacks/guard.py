"""Turns a fault in measuring into one warning and a note, so that training goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from steptally.errors import ConfigError, warn
from steptally.switch import switched_off

T = TypeVar("T")

# The parts that both the recorder and an adapter can switch off.
TIMING = "timing"
COUNTING = "counting parameters"
FLOPS = "counting FLOPs"
PEAKS = "finding the device's peak"

COMPILATIONS = "explaining compilations"
FOLLOWING = "following the run"
MEASURING = "measuring"
PRINTING = "printing"


class Guard:
    """Keeps a run's notes. Each part of the measuring has a name, and fails at most once."""

    def __init__(self, budgeted: bool = False) -> None:
        self._fatal = (Exception if budgeted else ConfigError,)
        self.notes: list[str] = []
        self.failed: set[str] = set()

    def may_measure(self) -> bool:
        if switched_off():
            self.note("nothing is measured, because STEPTALLY=0.")
        return not switched_off()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            warn(text)

    def fail(self, part: str, error: Exception) -> None:
        if part not in self.failed:
            self.failed.add(part)
            self.warn(
                f"{part} failed and is off for the rest of the run; training goes on. "
                f"{type(error).__name__}: {error}"
            )

    def call(
        self,
        part: str,
        function: Callable[..., T],
        *args: Any,
        raises: tuple[type[Exception], ...] = (),
    ) -> T | None:
        """The function's result, or None if this part fails now or has failed before."""
        if part in self.failed:
            return None
        try:
            return function(*args)
        except raises:
            raise
        except Exception as error:
            self.fail(part, error)
            return None

    def follow(self, function: Callable[..., T], *args: Any) -> T | None:
        """Run a step of keeping count. Where a budget depends on it, its faults are raised."""
        if FOLLOWING in self.failed:
            return None
        try:
            return function(*args)
        except self._fatal:
            raise
        except Exception as error:
            self.fail(FOLLOWING, error)
            return None
