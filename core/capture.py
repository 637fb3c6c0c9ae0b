"""A window of steps to profile, as `Tally(profile=...)` or `steptally nsight --run` asks for it."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from steptally.checks import whole_number
from steptally.errors import ConfigError

#: How `steptally nsight --run` reaches the Tally in the command that it starts.
VARIABLE = "STEPTALLY_CAPTURE"


def check_window(window: object) -> tuple[int, int]:
    """Check `profile=`, and return the counts of finished steps at which to start and stop."""
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ConfigError(
            f"profile={window!r} is not a window of steps. Pass one such as (10, 13), which "
            "captures the three steps that follow the first ten."
        )
    start = whole_number("profile[0]", window[0], least=0)
    return start, whole_number("profile[1]", window[1], least=start + 1)


@dataclass(frozen=True)
class Capture:
    """A request from `steptally nsight --run`. Its steps count from the process's start.

    With "framework", the Tally runs the framework's profiler and writes a trace. With "nsight",
    it tells the tool that it runs under when to collect, by cudaProfilerStart and
    cudaProfilerStop. Either way it then creates `done_file`, and training goes on.
    """

    start: int
    stop: int
    by: Literal["framework", "nsight"]
    folder: str

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Capture | None:
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None


def trace_file(folder: str | os.PathLike[str], rank: int = 0) -> Path:
    """Return the path of the torch profiler's trace of a window."""
    return Path(folder, f"rank{rank}.trace.json")


def done_file(folder: str | os.PathLike[str], rank: int = 0) -> Path:
    return Path(folder, f"rank{rank}.done")
