"""What a benchmark's loop is told, and what it must show for itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

_EXPECTED = ("total_weights", "step_time", "samples_per_second", "mfu", "loss", "learning_rate")


class Pace:
    """A loop takes `steps` steps, and calls `step` once in each."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.taken = 0
        #: The loop may set these: a wait for its device, and work to do off the clock.
        self.drain: Callable[[], object] = tuple
        self.tidy: Callable[[], object] = tuple

    def step(self) -> None:
        self.taken += 1


def checked(summary: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """A tally that had switched itself off would look cheap."""
    missing = [name for name in _EXPECTED if name not in summary]
    failed = [note for note in summary["notes"] if "failed" in note]
    if missing or failed or summary["steps"] != steps:
        raise RuntimeError(f"the tally did not measure all of {steps} steps: {summary}")
    return dict(summary)
