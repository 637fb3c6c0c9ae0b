"""The mean, median and 95th percentile of the ordinary steps, by phase and by rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steptally.analysis.reports.digest import Rank
from steptally.analysis.runs.columns import Column


class Spread(NamedTuple):
    mean: float
    median: float
    p95: float


def spread(ranks: Sequence[Rank], phase: str | None = None) -> Spread | None:
    """Summarize the step time or one phase over these ranks. Returns None without steps."""
    return spread_of(np.concatenate([rank.times(phase) for rank in ranks]))


def spread_of(times: Column) -> Spread | None:
    if not len(times := times[~np.isnan(times)]):
        return None
    median, p95 = np.quantile(times, [0.5, 0.95]).tolist()
    return Spread(mean_of(times), median, p95)


def mean_of(times: Column) -> float:
    """Return the mean of the known times, or NaN. It is far cheaper than `spread_of`."""
    known = times[~np.isnan(times)]
    return float(known.mean()) if len(known) else np.nan
