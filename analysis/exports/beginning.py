"""The zero of the time axis that all of a run's processes share."""

from __future__ import annotations

import numpy as np

from steptally.analysis.reports.digest import Digest


def beginning(digest: Digest) -> float:
    """In Unix time. Another thread's phase may have begun before its process started to measure."""
    return min(
        process.origin + float(np.min(starts, initial=0, where=starts > -process.origin))
        for rank in digest.ranks
        for process in rank.processes
        for starts in (process.spans.start, process.steps.start)
    )
