"""Intervals by the method of batch means.

Neighbouring steps are alike, since a machine's speed drifts. Taken one by one, a million of them
would claim a precision that a second run does not bear out. So a run is cut into a few long
stretches, and the noise is the scatter between those. What single steps explain of that scatter
averages out over the run. The rest is drift, which does not: the next run may sit wholly at the
level of any one stretch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from steptally.analysis.runs.columns import Column

FEWEST_STEPS = 4
_STRETCHES = 6
#: Student's t for 95% on two sides, by the degrees of freedom.
_T = {3: 3.182, 4: 2.776, 5: 2.571}


class Noise(NamedTuple):
    error: float  #: the standard error, as a share of the value
    freedom: int


def noise_of(tops: Column, bottoms: Column) -> Noise | None:
    """Estimate the noise of `sum(tops) / sum(bottoms)`. Each array has one value per step."""
    known = ~np.isnan(tops + bottoms)
    tops, bottoms = tops[known], bottoms[known]
    if len(tops) < FEWEST_STEPS or min(tops.sum(), bottoms.sum()) <= 0:
        return None
    count = min(_STRETCHES, len(tops))
    excess = tops / tops.sum() - bottoms / bottoms.sum()
    parts = np.array([part.sum() for part in np.array_split(excess, count)])
    variance = count * float(parts.var(ddof=1))
    from_single_steps = float(np.square(np.diff(excess)).sum()) / 2
    drift = max(0.0, variance - from_single_steps)
    return Noise(math.sqrt(variance + (count - 1) * drift), count - 1)


def interval(ratio: float, a: Noise, b: Noise) -> tuple[float, float]:
    """Return the 95% interval of a ratio. It is on a log scale, so it stays above zero."""
    spread = math.exp(_T[min(a.freedom, b.freedom)] * math.hypot(a.error, b.error))
    return ratio / spread, ratio * spread
