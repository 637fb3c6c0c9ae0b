"""Turns a fault in measuring into one warning and a note, so that training goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from steptally.errors import ConfigError, warn

T = TypeVar("T")

FOLLOWING = "following the run"


class Guard:
    """Keeps a run's notes. Each part of the measuring has a name, and fails at most once."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.failed: set[str] = set()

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

    def call(self, part: str, function: Callable[..., T], *args: Any) -> T | None:
        """The function's result, or None if this part fails now or has failed before."""
        if part in self.failed:
            return None
        try:
            return function(*args)
        except Exception as error:
            self.fail(part, error)
            return None

    def follow(self, budgeted: bool, function: Callable[..., T], *args: Any) -> T | None:
        """Run a step of keeping count. A budget depends on it, so then its faults are raised."""
        if FOLLOWING in self.failed:
            return None
        try:
            return function(*args)
        except Exception as error:
            if budgeted or isinstance(error, ConfigError):
                raise
            self.fail(FOLLOWING, error)
            return None
