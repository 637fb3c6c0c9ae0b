"""The mean, median and 95th percentile of the ordinary steps, by phase and by rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steptally.analysis.reports.digest import Rank


class Spread(NamedTuple):
    mean: float
    median: float
    p95: float


def spread(ranks: Sequence[Rank], phase: str | None = None) -> Spread | None:
    """Of the step time or of one phase, over all these ranks' steps. None if they have none."""
    times = np.concatenate([rank.times(phase) for rank in ranks])
    if not len(times := times[~np.isnan(times)]):
        return None
    median, p95 = np.quantile(times, [0.5, 0.95]).tolist()
    return Spread(float(times.mean()), median, p95)
