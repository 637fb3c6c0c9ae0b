"""When to take a reading that is worth having often early in a run, and seldom later."""

from __future__ import annotations

_SHORTEST, _LONGEST, _SHARE = 2, 200, 20


class ReadingSchedule:
    """Due at the first count and at every other, then a twentieth of the count so far apart."""

    def __init__(self) -> None:
        self._count = 0
        self._next = 1

    def tick(self) -> bool:
        self._count += 1
        if self._count < self._next:
            return False
        self._next += min(max(self._count // _SHARE, _SHORTEST), _LONGEST)
        return True
