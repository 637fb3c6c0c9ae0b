"""Writes an output to a stream or a path. A file is replaced atomically, and never a run record."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from steptally.analysis.errors import AnalysisError
from steptally.analysis.runs.files import RECORD_NAME

#: A path, or a stream of text or of bytes.
Target = str | os.PathLike[str] | IO[str] | IO[bytes]

_RECORD_HEADER = re.compile(rb'\A[^\n]*"kind"\s*:\s*"header"')


def write(pieces: Iterable[str], target: Target) -> None:
    """Write text to a path or a stream. A stream stays open, and a binary one gets UTF-8."""
    if isinstance(target, str | os.PathLike):
        with explained(target):
            _to_path(pieces, Path(target).expanduser())
    elif hasattr(target, "write"):
        _to_stream(pieces, target)
    else:
        raise TypeError(f"target={target!r} cannot be written to. Pass a path or an open file.")


@contextlib.contextmanager
def explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Reword an OSError to name the user's path, and not our temporary file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise AnalysisError(f"{os.fspath(path)} cannot be written: {reason}.") from error


def draft_name() -> str:
    return f".steptally-{os.urandom(6).hex()}.part"


def _to_stream(pieces: Iterable[str], stream: IO[Any]) -> None:
    try:
        stream.write("")  # a probe, since tempfile's wrappers subclass no text or binary stream
    except TypeError:
        for piece in pieces:
            data = piece.encode()
            while data:
                taken = stream.write(data)  # an unbuffered stream may take only a part
                data = data[taken:] if isinstance(stream, io.RawIOBase) else b""
    else:
        for piece in pieces:
            stream.write(piece)
    if hasattr(stream, "flush"):
        stream.flush()


def _to_path(pieces: Iterable[str], path: Path) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced by a file
        with path.open("wb") as file:
            _to_stream(pieces, file)
        return
    real = Path(os.path.realpath(path))
    if RECORD_NAME.fullmatch(path.name) or RECORD_NAME.fullmatch(real.name) or _is_record(real):
        raise AnalysisError(
            f"{path} is a run record, or would be taken for one. Choose another name."
        )
    if real.exists() and not os.access(real, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = real.with_name(draft_name())
    file = draft.open("xb")
    try:
        with file:
            _to_stream(pieces, file)
        with contextlib.suppress(OSError):  # it is new, or its file system has no modes
            shutil.copymode(real, draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _is_record(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return _RECORD_HEADER.match(file.read(4096)) is not None
