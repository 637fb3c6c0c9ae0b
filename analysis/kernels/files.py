"""Reads the files of one profile, and tells from their content what each one is."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Literal, NamedTuple

from steptally.analysis.errors import AnalysisError
from steptally.analysis.kernels import source, tool_messages, trace
from steptally.analysis.kernels.cells import DecimalMark, Numbers
from steptally.analysis.kernels.rows import TableHeader, table_rows
from steptally.analysis.kernels.table_formats import READERS, Entry
from steptally.text import seconds

Source = Literal["ncu", "nsys", "trace", "joined"]

_COPY = re.compile(r"\[CUDA mem(?:cpy|set)|Mem(?:cpy [A-Z]to[A-Z]|set \(|set$)")


class KernelTime(NamedTuple):
    """One or more launches of a kernel: their time in seconds, and their shares of the peaks."""

    name: str
    time: float | None
    sm: float | None = None
    dram: float | None = None
    launches: int | None = None


@dataclass
class Profile:
    work: dict[Source, list[KernelTime]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _work(entry: Entry, kind: Source, numbers: Numbers, path: str) -> KernelTime:
    stated = entry.launches and round(numbers.value(entry.launches))
    return KernelTime(
        entry.name or f"{path}:{entry.time and entry.time.line}",
        numbers.seconds(entry.time),
        numbers.ratio(entry.sm),
        numbers.ratio(entry.dram),
        1 if kind == "ncu" else stated,
    )


def _rows_missing(entries: list[Entry], numbers: Numbers) -> bool:
    """Return whether nsys's own percentages show that rows of its summary are missing."""
    shares = [numbers.value(entry.share) for entry in entries if entry.share]
    # Each is rounded to a tenth.
    return len(shares) == len(entries) > 0 and sum(shares) + 0.05 * len(shares) < 99


def _read_tables(path: str, text: Iterable[str], mark: DecimalMark | None) -> Profile:
    numbers = Numbers(mark)
    messages: list[str] = []
    entries: dict[Source, list[Entry]] = {}
    first_summary: TableHeader | None = None
    for header, rows in groupby(table_rows(source.lines(text), messages), lambda row: row.header):
        if header.form == "nsys":
            first_summary = first_summary or header
            if header.columns != first_summary.columns:
                continue  # Another report on the same launches.
        numbers.comma_separated = header.delimiter == ","
        kind: Source = header.form if header.form in ("nsys", "joined") else "ncu"
        entries.setdefault(kind, []).extend(READERS[header.form](header, rows, numbers))
    if not entries:
        cause = tool_messages.explain(messages) or (
            "it needs a header and rows from `ncu --csv`, from `nsys stats --report "
            "cuda_gpu_kern_sum --format csv`, or with the columns nsys_time_ms, "
            "ncu_sm_pct_of_peak and ncu_dram_pct_of_peak; or the JSON of a torch profiler trace."
        )
        raise AnalysisError(f"has no table of kernels: {cause}")
    work = {kind: [_work(e, kind, numbers, path) for e in found] for kind, found in entries.items()}
    notes = [f"has an error from ncu: {error}" for error in tool_messages.tool_errors(messages)[:3]]
    if bad := numbers.impossible:
        notes.append(
            f"has percentages far above 100, which count as not measured: {len(bad):,} in all, "
            f"such as {bad[0].text!r} in line {bad[0].line}."
        )
    if _rows_missing(entries.get("nsys", []), numbers):
        notes.append("lacks rows, by its Time (%) column. The coverage is of the rows that it has.")
    return Profile(work, notes)


def _read(path: str, mark: DecimalMark | None) -> tuple[Profile, bytes]:
    """Return a file's kernels, and a hash of its text."""
    digest = hashlib.sha256()

    def digested(pieces: Iterator[str]) -> Iterator[str]:
        for piece in pieces:
            digest.update(piece.encode())
            yield piece

    with closing(source.pieces(path)) as pieces:
        text = digested(pieces)
        start = next(text, "")
        if not start.strip():
            raise AnalysisError("is empty. Check that the tool that wrote it ran to its end.")
        if trace.is_trace(start):
            totals = trace.kernel_times(start, text).items()
            profile = Profile(
                {"trace": [KernelTime(name, t, launches=n) for name, (t, n) in totals]}
            )
        elif "\0" in start[:64]:
            raise AnalysisError("is binary. Pass CSV, or the JSON of a torch profiler trace.")
        else:
            profile = _read_tables(path, chain([start], text), mark)
    return profile, digest.digest()


def read_profile(paths: Iterable[str], mark: DecimalMark | None = None) -> Profile:
    whole = Profile()
    seen: dict[bytes, str] = {}
    copies = 0.0
    for path in paths:
        try:
            part, digest = _read(path, mark)
        except AnalysisError as error:
            # The readers' messages say what the file is or has, and leave its name to this place.
            raise AnalysisError(f"{path} {error}") from None
        if digest in seen:
            whole.notes.append(f"{path} is the same as {seen[digest]}, and counts once.")
            continue
        seen[digest] = path
        whole.notes += [f"{path} {note}" for note in part.notes]
        for kind, found in part.work.items():
            whole.work.setdefault(kind, []).extend(w for w in found if not _COPY.match(w.name))
            copies += sum(w.time or 0 for w in found if _COPY.match(w.name))
    if copies:
        whole.notes.append(f"Memory copies and sets are no kernels: {seconds(copies)} is left out.")
    return whole
