"""What a benchmark's loop is told, and what it must show for itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

_EXPECTED = ("total_weights", "step_time", "samples_per_second", "mfu", "loss", "learning_rate")


class Pace(Protocol):
    """A loop takes `steps` steps, and calls `step` once in each."""

    steps: int
    drain: Callable[[], object]
    tidy: Callable[[], object]

    def step(self) -> None: ...


def checked(summary: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """A tally that had switched itself off would look cheap."""
    missing = [name for name in _EXPECTED if name not in summary]
    failed = [note for note in summary["notes"] if "failed" in note]
    if missing or failed or summary["steps"] != steps:
        raise RuntimeError(f"the tally did not measure all of {steps} steps: {summary}")
    return dict(summary)
