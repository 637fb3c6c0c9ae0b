"""Images with captions: scikit-learn's handwritten digits, or a folder of your own."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

Example = tuple[Path | Image.Image, str]

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
CAPTION_COLUMNS = ("text", "caption", "prompt")


class DataError(ValueError):
    """The folder cannot be trained on. The message names the file and the fix."""


class CaptionedImages(Dataset[dict[str, torch.Tensor | str]]):
    """Square RGB crops with values from -1 to 1."""

    def __init__(self, examples: Sequence[Example], size: int) -> None:
        self.examples = examples
        self.size = size

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor | str]:
        source, caption = self.examples[index]
        image = open_rgb(source) if isinstance(source, Path) else source
        pixels = np.array(ImageOps.fit(image, (self.size, self.size)), dtype=np.float32)
        return {
            "pixel_values": torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1,
            "caption": caption,
        }


def open_rgb(path: Path) -> Image.Image:
    """Upright, and on white where it is transparent."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def digits() -> list[Example]:
    """The 1,797 handwritten digits of the UCI repository, each with its value as the caption."""
    data = load_digits()
    return [
        (Image.fromarray((image * 255 / 16).astype(np.uint8)).convert("RGB"), str(label))
        for image, label in zip(data.images, data.target, strict=True)
    ]


def read_folder(folder: Path) -> list[Example]:
    """Captions come from metadata.jsonl, else metadata.csv, else a .txt beside each image."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder.")
    if (metadata := folder / "metadata.jsonl").exists():
        pairs = _listed(metadata, _json_rows(metadata))
    elif (metadata := folder / "metadata.csv").exists():
        pairs = _listed(metadata, _csv_rows(metadata))
    else:
        images = [p for p in sorted(folder.rglob("*")) if p.suffix.lower() in IMAGE_SUFFIXES]
        pairs = [(path, _caption_beside(path)) for path in images if not path.name.startswith(".")]
    if not pairs:
        raise DataError(f"{folder} holds no captioned images.")
    for path, _ in pairs:
        try:
            open_rgb(path)
        except OSError as error:
            raise DataError(f"{path} cannot be read as an image ({error}).") from None
    return list(pairs)


def _read_text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _caption_beside(image: Path) -> str:
    for suffix in (".txt", ".TXT"):
        if (path := image.with_suffix(suffix)).exists():
            return _read_text(path).strip()
    raise DataError(f"{image} has no caption. Write one in {image.stem}.txt beside it.")


def _json_rows(path: Path) -> list[tuple[int, object]]:
    rows: list[tuple[int, object]] = []
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        try:
            rows += [(number, json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {number}, is not JSON: {error.msg}.") from None
    return rows


def _csv_rows(path: Path) -> list[tuple[int, object]]:
    text = _read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None
    header = [cell.strip().lower() for cell in lines[0][1]] if lines else []
    for number, cells in lines[1:]:
        if "".join(cells[len(header) :]).strip():
            raise DataError(
                f"{path}, line {number}, has more cells than the header in the first line. "
                f"Put a caption that holds {delimiter!r} in double quotes."
            )
    return [(number, dict(zip(header, cells, strict=False))) for number, cells in lines[1:]]


def _listed(path: Path, rows: list[tuple[int, object]]) -> list[tuple[Path, str]]:
    pairs = []
    for number, row in rows:
        fields = row if isinstance(row, dict) else {}
        name = fields.get("file_name")
        caption = next((fields[column] for column in CAPTION_COLUMNS if column in fields), None)
        if not isinstance(name, str) or not isinstance(caption, str):
            raise DataError(f'{path}, line {number}, needs a "file_name" and a "text".')
        pairs.append((path.parent / name.strip(), caption.strip()))
    return pairs
