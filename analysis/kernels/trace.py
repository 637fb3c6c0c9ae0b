"""Kernel times from a torch profiler trace, read one event at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from steptally.analysis.errors import AnalysisError
from steptally.analysis.kernels.source import RECORD_LIMIT

_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{)')
_BETWEEN = re.compile(r"[\s,]*")
#: Annotations on the GPU's rows lie over these, and would count their time again.
_DEVICE_WORK = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}


def is_trace(start: str) -> bool:
    """Recognize a trace by its keys, since a program's output above a table can be JSON too."""
    first = start.lstrip()[:1]
    return (first == "{" and '"traceEvents"' in start) or (first == "[" and '"ph"' in start)


def _events(text: str, more: Iterator[str]) -> Iterator[Any]:
    if (found := _EVENTS.search(text)) is None:
        raise AnalysisError("has no list of trace events. Write it with export_chrome_trace().")
    # Not strict, since the profiler writes some users' strings without escaping them.
    decode = json.JSONDecoder(strict=False).raw_decode
    position, count = found.end(), 0
    while True:
        gap = _BETWEEN.match(text, position)
        position = gap.end() if gap else position
        if text.startswith("]", position):
            return
        try:
            event, position = decode(text, position)
        except (ValueError, RecursionError):
            piece = next(more, "")
            if not piece or len(text) - position > RECORD_LIMIT:
                raise AnalysisError(
                    f"is a trace that is cut short or damaged after {count:,} events. Let the "
                    "profiler finish writing it, and copy it whole."
                ) from None
            text, position = text[position:] + piece, 0
        else:
            count += 1
            yield event


def kernel_times(start: str, more: Iterator[str]) -> dict[str, tuple[float, int]]:
    """Return the seconds and the launches of each kernel, by its name."""
    totals: dict[str, tuple[float, int]] = {}
    for event in _events(start, more):
        if not isinstance(event, dict) or str(event.get("cat")).lower() not in _DEVICE_WORK:
            continue
        if event.get("ph", "X") != "X":
            continue
        name, duration = str(event.get("name")), event.get("dur")
        if not isinstance(duration, int | float) or not 0 <= duration < 1e30:
            raise AnalysisError(
                f"has the duration {duration!r} for {name[:80]!r}. Record the trace again."
            )
        time, launches = totals.get(name, (0.0, 0))
        # Microseconds, whatever the trace's displayTimeUnit.
        totals[name] = time + duration * 1e-6, launches + 1
    if not totals:
        raise AnalysisError(
            "is a trace with no GPU kernels. Train on a GPU, and record the trace with "
            "ProfilerActivity.CUDA among the torch profiler's activities."
        )
    return totals
