"""Sections, JSON and messages, as the commands print them."""

from __future__ import annotations

import json
import sys
from typing import Any

from steptally.record import spell_non_finite
from steptally.text import printable


def as_sections(sections: dict[str, list[str]]) -> list[str]:
    return ["\n".join([title, *lines]) for title, lines in sections.items() if lines]


def as_json(value: Any) -> str:
    return json.dumps(spell_non_finite(value), indent=2, allow_nan=False)


def tell(message: str) -> None:
    """Print one line on standard error, which leaves standard output to the result."""
    print(f"steptally: {printable(message)}", file=sys.stderr, flush=True)
