"""Tables for the terminal, and JSON, as the commands print them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from steptally.record import spell_non_finite
from steptally.text import printable


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Indented lines, with the columns in `left` to the left and the others to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [x.ljust(widths[n]) if n in left else x.rjust(widths[n]) for n, x in enumerate(row)]
        lines.append("  ".join(["", *cells]).rstrip())
    return lines


def as_sections(sections: dict[str, list[str]]) -> list[str]:
    return ["\n".join([title, *lines]) for title, lines in sections.items() if lines]


def as_json(value: Any) -> str:
    return json.dumps(spell_non_finite(value), indent=2, allow_nan=False)
