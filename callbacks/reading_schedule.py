"""When to take a reading that is worth having often early in a run, and seldom later."""

from __future__ import annotations

_SHORTEST, _LONGEST, _SHARE = 2, 200, 20


class ReadingSchedule:
    """Schedules readings every other step at first, then a twentieth of the steps so far apart."""

    def __init__(self) -> None:
        self.due_at = 1

    def is_due(self, step: int) -> bool:
        """Say whether to take a reading in this step. If so, the next one is scheduled."""
        if step < self.due_at:
            return False
        self.due_at = step + min(max(step // _SHARE, _SHORTEST), _LONGEST)
        return True
