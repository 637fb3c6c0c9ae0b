"""Spreads intervals over tracks so that those on one track nest, as a trace's slices must."""

from __future__ import annotations

import heapq

#: Beyond these, a track takes a slice only once it is empty, which keeps the search short.
_NESTING_TRACKS = 8
#: Perfetto limits how deep slices may lie on one track.
_DEEPEST = 200


class Tracks:
    """Assigns intervals to tracks. Pass them by start, and the longer first on a tie."""

    def __init__(self) -> None:
        self._open_ends: list[list[int]] = [[] for _ in range(_NESTING_TRACKS)]
        self._spare: list[tuple[int, int]] = []  #: a heap of each one's end and number

    def place(self, start: int, end: int) -> int:
        """Return a track on which this interval nests in or follows all earlier ones."""
        for number, ends in enumerate(self._open_ends):
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (end <= ends[-1] and len(ends) < _DEEPEST):
                ends.append(end)
                return number
        number = _NESTING_TRACKS + len(self._spare)
        if self._spare and self._spare[0][0] <= start:
            number = heapq.heappop(self._spare)[1]
        heapq.heappush(self._spare, (end, number))
        return number
