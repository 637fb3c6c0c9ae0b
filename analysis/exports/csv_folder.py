"""Fills a folder with CSV files, in place of an earlier export and beside the user's own files."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from steptally.analysis.errors import AnalysisError
from steptally.analysis.exports.csv_cells import file_name
from steptally.analysis.exports.csv_rows import header_of, rows_by_file
from steptally.analysis.exports.targets import draft_name, explained
from steptally.analysis.reports.digest import Digest

_NAME_AND_KIND = re.compile(r'((?:"[^"]*")*),(step|standard|phase|pause|timer|gauge),')


def write_csv(digest: Digest, folder: str | os.PathLike[str]) -> list[Path]:
    """Write the files and return them. The folder changes only once all of them are whole."""
    path = Path(folder).expanduser()
    with explained(folder):
        if path.exists() and not path.is_dir():
            raise AnalysisError(f"{path} is a file, and CSV needs a folder: one file per phase.")
        path.mkdir(parents=True, exist_ok=True)
        earlier = {file.name for file in path.iterdir() if _is_ours(file)}
        drafts = path / draft_name()
        drafts.mkdir()
        try:
            written = _draft(digest, drafts, path, earlier)
            for name in written:
                (drafts / name).replace(path / name)
            for name in earlier.difference(written):
                (path / name).unlink()
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
    return [path / name for name in written]


def _draft(digest: Digest, drafts: Path, folder: Path, earlier: set[str]) -> list[str]:
    written: dict[str, None] = {}
    for name, lines in rows_by_file(digest):
        if name not in written:
            if name not in earlier and os.path.lexists(folder / name):
                raise AnalysisError(
                    f"{folder / name} is in the way, and is not a file as steptally wrote it. "
                    "Move it, or choose another folder."
                )
            written[name], lines = None, header_of(name) + lines
        # Opened each time, since there may be more names than a process may have open files.
        with (drafts / name).open("ab") as file:
            file.write(lines.encode())
    return list(written)


def _is_ours(path: Path) -> bool:
    """Recognize an exported file by its header and its name. A renamed copy is the user's."""
    if path.suffix != ".csv" or path.is_symlink() or not path.is_file():
        return False
    try:
        with path.open(encoding="utf-8", newline="") as file:
            if file.read(len(header := header_of(path.name))) != header:
                return False
            row = file.readline()
            while row.count('"') % 2 and (more := file.readline()):  # a name with line breaks
                row += more
    except (OSError, UnicodeDecodeError):
        return False
    if not row:
        return path.name == "step.csv"
    found = _NAME_AND_KIND.match(row)
    return found is not None and file_name(found[2], found[1]) == path.name
