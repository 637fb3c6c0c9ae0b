"""Numbers as the page words them."""

from __future__ import annotations

import math

from steptally.text import figure

_TIME_UNITS = ((7200, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (1e-3, 1e-3, "ms"))


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return ""
    if seconds == 0:
        return "0 s"
    units = ((size, name) for least, size, name in _TIME_UNITS if abs(seconds) >= least)
    size, name = next(units, (1e-6, "µs"))
    return f"{figure(seconds / size)} {name}"


def memory(size: float) -> str:
    return f"{figure(size / 2**30)} GiB" if size >= 2**30 else f"{figure(size / 2**20)} MiB"


def share(part: float, whole: float = 1) -> str:
    if not whole:
        return ""
    return "<0.1%" if 0 < part / whole < 0.001 else f"{part / whole:.1%}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
