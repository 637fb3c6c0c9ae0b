"""Converts between batches and steps when gradient accumulation carries over between epochs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable


class Accumulation:
    """An accumulation factor: `every` batches per step, or a schedule by the step's index."""

    def __init__(self, every: int | Callable[[int], int] = 1) -> None:
        self._schedule = every if callable(every) else None
        self.is_one = every == 1
        # Where each stretch of equal steps begins, and the size of its steps.
        self._first_steps, self._first_batches = [0], [0]
        self._sizes = [every(0) if callable(every) else every]
        self._known_steps, self._known_batches = 1, self._sizes[0]

    def batches_in(self, steps: int) -> int:
        """Return the number of batches in the first `steps` steps."""
        self._read_schedule(steps, 0)
        at = bisect_right(self._first_steps, steps) - 1
        return self._first_batches[at] + (steps - self._first_steps[at]) * self._sizes[at]

    def steps_in(self, batches: int) -> int:
        """Return the number of steps that the first `batches` batches complete."""
        if self._schedule is None:
            return batches // self._sizes[0]
        self._read_schedule(0, batches)
        at = bisect_right(self._first_batches, batches) - 1
        return self._first_steps[at] + (batches - self._first_batches[at]) // self._sizes[at]

    def steps_covering(self, batches: int) -> int:
        """Return the fewest whole steps that hold `batches` batches."""
        return self.steps_in(batches - 1) + 1 if batches else 0

    def _read_schedule(self, steps: int, batches: int) -> None:
        while self._schedule and (self._known_steps < steps or self._known_batches < batches):
            if (size := self._schedule(self._known_steps)) != self._sizes[-1]:
                self._first_steps.append(self._known_steps)
                self._first_batches.append(self._known_batches)
                self._sizes.append(size)
            self._known_steps += 1
            self._known_batches += size
