"""Lays one thread's events out in rows, and thins a row that has too many."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from steptally.analysis.page.thinning import highest, run_starts
from steptally.analysis.runs.columns import Column, Indices


class Thinned(NamedTuple):
    """Indices into a row. Each stretch from `first` to `last` is drawn as one block."""

    kept: Indices  #: the longest event of each stretch, which is drawn as it is
    first: Indices
    last: Indices


def rows_of(start: Column, end: Column, most: int) -> list[Indices]:
    """Lay events out in rows without overlap, each below the events that contain it.

    Events that do not fit in `most` rows are left out.
    """
    # Backwards, since of two with the same times the outer one comes later in the file.
    left = len(start) - 1 - np.lexsort((-end[::-1], start[::-1]))
    rows: list[Indices] = []
    while len(left) and len(rows) < most:
        ends = end[left]
        outer = np.concatenate(([True], ends[1:] > np.maximum.accumulate(ends)[:-1]))
        level, left = left[outer], left[~outer]
        # These end in the order in which they start, so taking turns keeps them apart.
        begun = np.searchsorted(start[level], end[level] - 1e-7)
        turns = max(1, int((begun - np.arange(len(level))).max()))
        rows += [level[turn::turns] for turn in range(min(turns, most - len(rows)))]
    return rows


def allowance(sizes: list[int], total: int) -> int:
    """Return the most events that a row may keep, so that all rows fit in `total`."""
    for done, size in enumerate(sorted(sizes)):
        if size > (even := total // (len(sizes) - done)):
            return even
        total -= size
    return max(sizes, default=0)


def thinned(start: Column, end: Column, time: Column, most: int) -> Thinned:
    """Reduce a row to at most `most` shapes, merging by time so that no block spans a long gap."""
    if len(start) <= most:
        every = np.arange(len(start))
        return Thinned(every, every, every)
    stretches = max(1, most // 2)
    length = (start[-1] - start[0]) / stretches or 1
    first = run_starts(np.minimum((start - start[0]) / length, stretches - 1).astype(np.int64))
    seconds = np.where(np.isfinite(time), time, end - start)
    return Thinned(highest(seconds, first), first, np.append(first[1:], len(start)) - 1)
