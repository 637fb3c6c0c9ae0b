"""Caption files: metadata.jsonl, metadata.csv, or a .txt beside a picture."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path

from finetuning.pictures import DataError

METADATA_NAMES = ("metadata.jsonl", "metadata.csv")
CAPTION_COLUMNS = ("text", "caption", "prompt")

Rows = list[tuple[int, dict[str, object]]]


def caption_beside(picture: Path) -> str:
    for path in (picture.with_suffix(".txt"), picture.with_suffix(".TXT")):
        if path.is_file() and (caption := _read_text(path).strip()):
            return caption
    raise DataError(f"{picture} has no caption. Write one in {picture.stem}.txt beside it.")


def read_metadata(path: Path) -> list[tuple[Path, str]]:
    """Each listed file with its caption, which is empty where the row has none."""
    listed = []
    for number, row in _csv_rows(path) if path.suffix.lower() == ".csv" else _json_rows(path):
        name = row.get("file_name")
        caption = next((row[column] for column in CAPTION_COLUMNS if column in row), None)
        if not isinstance(name, str) or not name.strip():
            raise DataError(f'{path}, line {number}, needs a "file_name".')
        if not isinstance(caption, str | None):
            raise DataError(f"{path}, line {number}, has the caption {caption}. Write one string.")
        listed.append((path.parent / name.strip().replace("\\", "/"), (caption or "").strip()))
    return listed


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_rows(path: Path) -> Rows:
    rows: Rows = []
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            # A number stays as it was written, and NaN is pandas' empty cell.
            row = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{path}, line {number}, is not JSON: {error.msg}. Write one object on each line."
            ) from None
        rows.append((number, row if isinstance(row, dict) else {}))
    return rows


def _csv_rows(path: Path) -> Rows:
    text = _read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None
    header = [cell.strip().lower() for cell in lines[0][1]] if lines else []
    if "file_name" not in header or not set(CAPTION_COLUMNS) & set(header):
        raise DataError(f"{path} starts with {header}. Make its first line file_name,text.")
    # A header may end in empty cells, under which half of a caption would be lost.
    width = max(index for index, name in enumerate(header, 1) if name)
    for number, cells in lines[1:]:
        if "".join(cells[width:]).strip():
            raise DataError(
                f"{path}, line {number}, has more cells than the header in the first line. "
                f"Put a caption that holds {delimiter!r} in double quotes."
            )
    return [(number, dict(zip(header, cells, strict=False))) for number, cells in lines[1:]]
