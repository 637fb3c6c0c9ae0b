"""Writes the progress line and other text to the console."""

from __future__ import annotations

import sys

from steptally.rows import LogEntry
from steptally.text import progress_text


def write_lines(text: str) -> None:
    """Print in a single write. In a notebook, a Rich bar recurses on an unfinished line."""
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def progress_line(entry: LogEntry) -> str:
    return progress_text(entry.step, entry.metrics)
