"""The flags of each step, where the columns have the steps of each flag."""

from __future__ import annotations

from steptally.analysis.runs.columns import Steps


def flags_by_row(steps: Steps) -> dict[int, str]:
    """Joined by spaces. A step with no flag is absent."""
    found: dict[int, str] = {}
    for flag, rows in steps.flags.items():
        for row in rows.tolist():
            found[row] = f"{found[row]} {flag}" if row in found else flag
    return found
