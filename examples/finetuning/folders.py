"""Which files of a folder are trained on, each checked before training starts."""

from __future__ import annotations

from pathlib import Path

from finetuning.captions import METADATA_NAMES, read_metadata, read_text
from finetuning.pictures import VIDEO_SUFFIXES, DataError, Example, decode

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"}


def read_folder(folder: Path, caption: str | None = None, videos: bool = False) -> list[Example]:
    """Captions come from `caption`, else metadata.jsonl or .csv, else a .txt beside each file."""
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES if videos else IMAGE_SUFFIXES
    files = [p for p in sorted(folder.rglob("[!.]*")) if p.is_file()]
    pictures = [p for p in files if p.suffix.lower() in suffixes]
    if caption is not None:
        pairs = [(path, caption) for path in pictures]
    elif metadata := [p for p in files if p.name in METADATA_NAMES]:
        pairs = read_metadata(metadata[0])
    else:
        pairs = [(path, read_text(path.with_suffix(".txt")).strip()) for path in pictures]
    if not pairs:
        raise DataError(f"{folder} holds no captioned images.")
    return [Example(p, text, sum(1 for _ in decode(p)) if videos else 1) for p, text in pairs]
