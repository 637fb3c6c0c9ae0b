"""Downsamples a curve to the extremes of each bucket, so that no spike is lost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steptally.analysis.runs.columns import Column, Indices


class Points(NamedTuple):
    step: Indices
    value: Column
    rank: Indices

    def at(self, rows: Indices) -> Points:
        return Points(self.step[rows], self.value[rows], self.rank[rows])


def bucket_width(first: int, last: int, buckets: int) -> int:
    """Return the steps per bucket with which `buckets` buckets cover `first` to `last`."""
    return -((first - last - 1) // buckets)


def run_starts(keys: Indices) -> Indices:
    """Return the index at which each run of equal keys begins."""
    return np.flatnonzero(np.concatenate(([len(keys) > 0], keys[1:] != keys[:-1])))


def highest(values: Column, starts: Indices) -> Indices:
    """Return the index of the first largest value in each run. There must be no NaN."""
    if not len(starts):
        return starts
    tops = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    hits = np.flatnonzero(values == tops)
    return hits[np.searchsorted(hits, starts)]


def extremes(parts: Sequence[Points], first: int, width: int, *, lows: bool) -> Points:
    """Return each bucket's highest point over all parts, and with `lows` its lowest too."""
    # Each part is thinned alone first, so that only what is left of them all needs sorting.
    kept = [_of_one_part(part, first, width, lows) for part in parts]
    if not kept:
        return Points(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.int64))
    joined = Points(*(np.concatenate(columns) for columns in zip(*kept, strict=True)))
    return _of_one_part(joined.at(np.argsort(joined.step, kind="stable")), first, width, lows)


def _of_one_part(points: Points, first: int, width: int, lows: bool) -> Points:
    starts = run_starts((points.step - first) // width)
    if len(starts) == len(points.step):
        return points
    rows = highest(points.value, starts)
    return points.at(np.union1d(rows, highest(-points.value, starts)) if lows else rows)
