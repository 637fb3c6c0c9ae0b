"""Numbers as the page words them, where that differs from the terminal."""

from __future__ import annotations

import math

from steptally import text


def duration(seconds: float) -> str:
    """Empty for what is unknown."""
    if not math.isfinite(seconds):
        return ""
    if seconds == 0:
        return "0 s"
    if seconds >= 0.9995:
        return text.duration(seconds)
    scale, unit = (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{text.figure(seconds * scale)} {unit}"


def share(part: float, whole: float = 1) -> str:
    if not whole:
        return ""
    return "<0.1%" if 0 < part / whole < 0.001 else f"{part / whole:.1%}"
