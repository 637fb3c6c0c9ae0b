"""Which files of a folder are trained on, each checked before training starts."""

from __future__ import annotations

import glob
import os
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from finetuning.captions import METADATA_NAMES, caption_beside, read_metadata
from finetuning.pictures import VIDEO_SUFFIXES, DataError, Example, decode

IMAGE_SUFFIXES = {".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".gif", ".bmp"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".jp2", ".tga", ".ppm", ".pgm"}
# Refused by name, because Pillow opens many a camera's raw file and gives only its thumbnail.
OTHER_IMAGE_SUFFIXES = {".heic", ".heif", ".hif", ".jxl", ".psd", ".exr", ".svg", ".raw", ".dng"}
OTHER_IMAGE_SUFFIXES |= {".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"}
OTHER_VIDEO_SUFFIXES = {".m4v", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".ogv"}


def read_folder(folder: Path, caption: str | None = None, videos: bool = False) -> list[Example]:
    """Every picture in the folder and below it, or one DataError that names all the bad ones.

    Captions come from `caption`, else metadata.jsonl or metadata.csv, else a .txt beside each file.
    With `videos`, videos and animations count with all their frames. Without, videos are left out
    and an animation gives its first frame.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder.")
    files = _files(folder)
    metadata = _metadata(files)
    if folder not in metadata and any(p.is_relative_to(folder / "train") for p in metadata):
        return read_folder(folder / "train", caption, videos)

    pictures = _pictures(files, videos)
    problems: list[str] = []
    if caption is not None:
        pairs = [(path, caption) for path in pictures]
    elif metadata:
        pairs = _listed(pictures, list(metadata.values()), videos)
        fix = 'Give it a row with a "text" in the metadata.'
        problems += [f"{path} has no caption. {fix}" for path, text in pairs if not text]
    else:
        pairs = []
        for path in pictures:
            try:
                pairs.append((path, caption_beside(path)))
            except DataError as error:
                pairs.append((path, ""))
                problems.append(str(error))
    if not pairs:
        raise DataError(f"{folder} holds no images{' or videos' if videos else ''}.")

    # Each thread holds a whole decoded photo, so many more of them would cost gigabytes.
    with ThreadPoolExecutor(max_workers=8) as pool:
        counts = list(pool.map(lambda pair: _frames_or_problem(pair[0], videos), pairs))
    # Unreadable files come first, as a misspelt file_name also leaves a picture uncaptioned.
    if problems := [count for count in counts if isinstance(count, str)] + problems:
        raise DataError.listing(f"{folder} cannot be trained on", problems)
    return [Example(*pair, int(count)) for pair, count in zip(pairs, counts, strict=True)]


def _files(folder: Path) -> list[Path]:
    # Unlike Path.rglob, glob skips hidden files and folders, and follows links to folders.
    names = [Path(name) for name in glob.glob("**", root_dir=folder, recursive=True)]
    paths = [folder / name for name in names if "__MACOSX" not in name.parts]
    return sorted((path for path in paths if not path.is_dir()), key=_identity)


def _identity(path: Path) -> str:
    """The same for each spelling of a path. macOS writes an é as two characters."""
    return unicodedata.normalize("NFC", Path(os.path.abspath(path)).as_posix())


def _metadata(files: list[Path]) -> dict[Path, Path]:
    """The metadata file of each folder that has one."""
    return {p.parent: p for name in METADATA_NAMES[::-1] for p in files if p.name.lower() == name}


def _pictures(files: list[Path], videos: bool) -> list[Path]:
    def having(suffixes: set[str], other_suffixes: set[str]) -> set[Path]:
        readable = {path for path in files if path.suffix.lower() in suffixes}
        others = {path for path in files if path.suffix.lower() in other_suffixes}
        # An original that lies beside its converted copy is not lost.
        converted = {path.with_suffix("") for path in readable}
        return readable | {path for path in others if path.with_suffix("") not in converted}

    images = having(IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES)
    clips = having(VIDEO_SUFFIXES, OTHER_VIDEO_SUFFIXES) if videos else set()
    return [path for path in files if path in images or path in clips]


def _listed(pictures: list[Path], metadata: list[Path], videos: bool) -> list[tuple[Path, str]]:
    """A pair for each row, and one with an empty caption for each picture that has no row."""
    found = {_identity(path): path for path in pictures}
    rows = [(found.get(_identity(p), p), text) for m in metadata for p, text in read_metadata(m)]
    listed = {path for path, _ in rows}
    rows += [(path, "") for path in pictures if path not in listed]
    left_out = set() if videos else VIDEO_SUFFIXES | OTHER_VIDEO_SUFFIXES
    rows.sort(key=lambda row: _identity(row[0]))
    return [(path, text) for path, text in rows if path.suffix.lower() not in left_out]


def _frames_or_problem(path: Path, videos: bool) -> int | str:
    """Decodes all that training may read, since a truncated file still has a good header."""
    if not os.path.isfile(path):
        return f"{path} is absent. Add it, or remove the row or link that names it."
    if path.suffix.lower() in OTHER_IMAGE_SUFFIXES:
        return f"{path} is in a format that is not read. Convert it to JPEG or PNG."
    if path.suffix.lower() in OTHER_VIDEO_SUFFIXES:
        return f"{path} is in a format that is not read. Convert it to MP4."
    try:
        frames = sum(1 for _ in islice(decode(path), None if videos else 1))
    except ImportError:
        return f"{path} needs PyAV. Run: pip install av"
    except Exception as error:  # Decoders raise anything from OSError to SyntaxError.
        return f"{path} cannot be decoded ({error}). Replace or remove it."
    return frames or f"{path} has no frames. Replace or remove it."
