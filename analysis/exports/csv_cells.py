"""Escapes the user's names for CSV cells and file names, so that none acts as a formula or path."""

from __future__ import annotations

import hashlib
import re

#: A spreadsheet runs a cell that begins so. With the apostrophe itself, the rule can be undone.
_FORMULA = re.compile(r"[\t\r\n']|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_PLAIN = re.compile(r"[a-z0-9_][a-z0-9_-]{0,59}")


def cell(text: str | None) -> str:
    """Quote a cell. Every one is quoted, since some spreadsheets also split at semicolons."""
    if not text:
        return ""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return '"' + ("'" if _FORMULA.match(text) else "") + text.replace('"', '""') + '"'


def file_name(kind: str, name_cell: str) -> str:
    """Name a file after its first row, which is also how a later export recognizes it.

    Lower-case ASCII is distinct on every file system, and the prefix rules out `CON` and `..`.
    """
    name = name_cell[1:-1]
    prefix = "" if kind in ("step", "standard") else f"{kind}-"
    if _PLAIN.fullmatch(name):
        return f"{prefix}{name}.csv"
    likeness = re.sub(r"[^a-z0-9]+", "_", name[:200].lower()).strip("_")[:40] or "_"
    return f"{prefix}{likeness}.{hashlib.sha256(name.encode()).hexdigest()[:12]}.csv"
