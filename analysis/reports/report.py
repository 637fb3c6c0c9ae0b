"""A run's report, and each form that it can take."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from steptally.analysis.reports.digest import Digest
from steptally.analysis.reports.replay import Replay
from steptally.analysis.reports.terminal import report_text
from steptally.callbacks.findings.finding import Finding


def report(run: str | os.PathLike[str]) -> Report:
    """Read a run's folder, a log folder that holds one run, or one file of a record.

    What is merely incomplete opens, with a note. Anything else raises AnalysisError.
    """
    return Report(Replay(run).digest())


class Report:
    """What `report` returns. `print` gives the text of `steptally report`."""

    def __init__(self, digest: Digest) -> None:
        self.digest = digest

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The costliest first."""
        return self.digest.findings

    def summary(self) -> dict[str, Any]:
        """What the run's own `summary()` gave, over all attempts and with all ranks' throughput."""
        return {**self.digest.summary, "notes": list(self.digest.summary["notes"])}

    def to_dict(self) -> dict[str, Any]:
        return {**self.summary(), "findings": [dataclasses.asdict(x) for x in self.findings]}

    def __str__(self) -> str:
        return report_text(self.digest)

    def __repr__(self) -> str:
        kinds = [finding.kind for finding in self.findings]
        return f"<Report: steps={self.digest.summary['steps']}, findings={kinds}>"
