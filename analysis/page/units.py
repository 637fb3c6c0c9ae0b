"""Durations as the page shows them. Unlike the terminal, it uses ms and µs."""

from __future__ import annotations

import math

from steptally import text


def duration(seconds: float) -> str:
    """Format a time, or return "" if it is unknown."""
    if not math.isfinite(seconds):
        return ""
    if seconds == 0:
        return "0 s"
    if seconds >= 0.9995:
        return text.duration(seconds)
    scale, unit = (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{text.figure(seconds * scale)} {unit}"
