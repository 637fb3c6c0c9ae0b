"""The progress line, and how text reaches the console."""

from __future__ import annotations

import sys

from steptally.rows import LogEntry
from steptally.text import progress_text


def write_lines(text: str) -> None:
    """In one write, unlike `print`: in a notebook, a Rich bar recurses on an unfinished line."""
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def progress_line(report: LogEntry) -> str:
    return progress_text(report.step, report.metrics)
