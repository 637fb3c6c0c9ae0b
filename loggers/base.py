"""The interface of a logger: a `Destination` opens a `Writer` for each run."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from steptally.errors import ConfigError
from steptally.names import PREFIX
from steptally.rows import LogEntry


def _nothing(completed: bool) -> None:
    pass


class Writer(NamedTuple):
    """A logger that is open for one run. Both functions are called in that logger's own thread."""

    write: Callable[[LogEntry], None]
    close: Callable[[bool], None] = _nothing  #: takes False after an exception


@runtime_checkable
class Destination(Protocol):
    """A logger's settings. It has no state, so a Tally can be pickled and serve several runs."""

    def open_writer(self, folder: Path) -> Writer:
        """Open the logger for the run in `folder`, in the training thread of process 0."""


def prefixed(entry: LogEntry) -> dict[str, float]:
    return {PREFIX + name: value for name, value in entry.metrics.items()}


def require(module: str, package: str) -> None:
    """Check that a logger's library is there, without the cost of importing it."""
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        raise ConfigError(f"This logger needs {package}. Install it with: pip install {package}")
