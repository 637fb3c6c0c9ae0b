"""The rows of the CSV files. docs/reference/record.md describes the columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from steptally.analysis.exports.csv_cells import cell, file_name
from steptally.analysis.exports.numbers import chunks, spelled
from steptally.analysis.reports.digest import Digest, Process
from steptally.analysis.runs.columns import Column, Indices, Label, StepColumns
from steptally.rows import GaugeInfo

HEADER = "name,kind,parent,rank,attempt,host,process,thread,step,start,end,seconds,flags\r\n"
_GAUGE_HEADER = HEADER.replace("parent", "unit").replace("seconds", "value")


def header_of(name: str) -> str:
    """Return the header line of the file with this name."""
    return _GAUGE_HEADER if name.startswith("gauge-") else HEADER


def rows_by_file(digest: Digest) -> Iterator[tuple[str, str]]:
    """Yield pairs of a file's name and more lines for it, one process after another."""
    yield file_name("step", cell("step")), ""  # also for a run that took none
    for process in digest.processes:
        header = process.header
        place = f"{header.rank},{header.attempt},{cell(header.host)},{header.process}"
        flags = {row: cell(text) for row, text in process.steps.flags_by_row().items()}
        yield from _of_steps(process, f"{place},{cell(header.thread)}", flags, digest.gauges)
        yield from _of_spans(process, place, flags)


def _of_steps(
    process: Process, place: str, flags: dict[int, str], gauges: Sequence[GaugeInfo]
) -> Iterator[tuple[str, str]]:
    steps = process.steps
    columns = [("step", "step", "", steps.time)]
    columns += [(name, "standard", "step", seconds) for name, seconds in steps.phases.items()]
    columns += [
        (g.name, "gauge", g.unit, steps.gauges[g.name]) for g in gauges if g.name in steps.gauges
    ]
    for part in chunks(len(steps)):
        starts, ends = _unix(process, steps.start[part]), _unix(process, steps.end[part])
        whens = list(map(",".join, zip(spelled(steps.step[part]), starts, ends, strict=True)))
        marks = [flags.get(row, "") for row in range(part.start, part.stop)]
        for name, kind, parent, values in columns:
            what = f"{cell(name)},{kind},{cell(parent)},{place}"
            rows = zip(whens, spelled(values[part]), marks, strict=True)
            every = kind != "gauge"  # a gauge has a row only for the steps in which it was read
            lines = [f"{what},{when},{x},{mark}\r\n" for when, x, mark in rows if x or every]
            yield file_name(kind, cell(name)), "".join(lines)


def _of_spans(process: Process, place: str, flags: dict[int, str]) -> Iterator[tuple[str, str]]:
    spans, steps = process.spans, process.steps
    if not len(spans):
        return
    files = [file_name(label.kind, cell(label.name)) for label in spans.labels]
    whats = [_what(label, place) for label in spans.labels]
    names, file_of_label = np.unique(files, return_inverse=True)
    file_of = file_of_label.astype(np.int32)[spans.label]
    order = np.lexsort((spans.start, file_of))
    resting = np.array([label.resting for label in spans.labels])
    timed = np.flatnonzero(np.isfinite(steps.start) & np.isfinite(steps.end))
    timed = timed[np.argsort(steps.start[timed], kind="stable")]
    bounds = steps.start[timed], steps.end[timed]
    groups = np.split(order, np.cumsum(np.bincount(file_of, minlength=len(names)))[:-1])
    for name, group in zip(names.tolist(), groups, strict=True):
        for rows in (group[part] for part in chunks(len(group))):
            label, start, end = spans.label[rows], spans.start[rows], spans.end[rows]
            holders = np.where(resting[label], -1, _holders(timed, *bounds, start, end))
            fields = zip(
                [whats[index] for index in label.tolist()],
                _numbers(steps, holders),
                _unix(process, start),
                _unix(process, end),
                spelled(spans.time[rows]),
                [flags.get(row, "") + "\r\n" for row in holders.tolist()],
                strict=True,
            )
            yield name, "".join(map(",".join, fields))


def _what(label: Label, place: str) -> str:
    return f"{cell(label.name)},{label.kind},{cell(label.parent)},{place},{cell(label.thread)}"


def _holders(rows: Indices, opens: Column, closes: Column, start: Column, end: Column) -> Indices:
    """Return the row of the step that contains each span, or -1 where none does."""
    if not len(rows):
        return np.full(len(start), -1)
    at = np.searchsorted(opens, start, side="right") - 1
    return np.where((at >= 0) & (end <= closes[at]), rows[at], -1)


def _numbers(steps: StepColumns, rows: Indices) -> list[str]:
    if not len(steps):
        return [""] * len(rows)
    pairs = zip(spelled(steps.step[rows]), rows.tolist(), strict=True)
    return [number if row >= 0 else "" for number, row in pairs]


def _unix(process: Process, seconds: Column) -> list[str]:
    with np.errstate(over="ignore"):
        return spelled(np.round(process.origin + seconds, 6))
