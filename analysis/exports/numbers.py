"""Columns of numbers as text, a few thousand rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
from numpy.typing import NDArray

_ROWS_AT_ONCE = 8192


def chunks(length: int) -> Iterator[slice]:
    return (slice(at, min(at + _ROWS_AT_ONCE, length)) for at in range(0, length, _ROWS_AT_ONCE))


def spelled(column: NDArray[Any]) -> list[str]:
    """Format each number in the shortest exact form, or as "" if it is not finite."""
    if not len(column):
        return []
    # Several times as fast as `repr`, which would be most of an export's time.
    return msgspec.json.encode(column.tolist())[1:-1].decode().replace("null", "").split(",")
