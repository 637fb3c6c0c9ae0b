"""Weights each kernel's share of the peaks by its time."""

from __future__ import annotations

import os
from collections.abc import Iterable
from math import fsum
from typing import Literal, get_args

from steptally.analysis.errors import AnalysisError
from steptally.analysis.kernels.cells import DecimalMark
from steptally.analysis.kernels.files import KernelTime, Profile, Source, read_profile
from steptally.analysis.kernels.matching import match
from steptally.analysis.kernels.names import parse
from steptally.analysis.kernels.result import Kernel, Unmatched, Utilization
from steptally.analysis.kernels.table_formats import DRAM_METRIC, SM_METRIC, TIME_METRIC

File = str | os.PathLike[str]
Metric = Literal["sm", "dram"]

#: In order of preference: ncu's durations are those of replays, with cold caches.
_TIME_SOURCES: dict[Source, str] = {
    "joined": "a joined summary",
    "nsys": "Nsight Systems",
    "trace": "a torch profiler trace",
    "ncu": "Nsight Compute",
}
_PROFILE = f"ncu --csv --metrics {TIME_METRIC},{SM_METRIC},{DRAM_METRIC} COMMAND"


def nsight(*files: File | Iterable[File], decimal: DecimalMark | None = None) -> Utilization:
    """Whole-model MFU and MBU from hardware counters: SM and DRAM throughput, weighted by time.

    Pass the files in any order, or as one list: the CSV of Nsight Compute, with the kernel summary
    of Nsight Systems or a torch profiler trace for the times; or a joined summary. `decimal` is
    "point" or "comma", for a file whose numbers do not tell. Raises `AnalysisError` where there is
    no result.
    """
    groups = ([item] if isinstance(item, str | os.PathLike) else item for item in files)
    paths = [os.fspath(path) for group in groups for path in group]
    if not paths:
        raise AnalysisError("No files were given. Pass ncu's CSV, and a source of kernel times.")
    if decimal not in (None, *get_args(DecimalMark)):
        raise AnalysisError(f"decimal={decimal!r} is not a decimal mark. Pass 'point' or 'comma'.")
    return _utilization(read_profile(paths, decimal))


def by_kernel(work: Iterable[KernelTime], *, summed: bool) -> list[list[KernelTime]]:
    """Group rows by kernel. Where each row is a sum already, truncated names stay apart."""
    groups: dict[str | int, list[KernelTime]] = {}
    for position, row in enumerate(work):
        apart = summed and parse(row.name).shortened
        groups.setdefault(position if apart else row.name, []).append(row)
    return list(groups.values())


def total_time(work: Iterable[KernelTime]) -> float:
    return fsum(row.time or 0 for row in work)


def _measured(work: Iterable[KernelTime], metric: Metric) -> list[KernelTime]:
    return [row for row in work if getattr(row, metric) is not None]


def _mean(work: Iterable[KernelTime], metric: Metric) -> float | None:
    rows = _measured(work, metric)
    if time := total_time(rows):
        return fsum(getattr(row, metric) * (row.time or 0) for row in rows) / time
    return fsum(getattr(row, metric) for row in rows) / len(rows) if rows else None


def _kernel(rows: list[KernelTime], profiled: list[KernelTime] | None, whole: float) -> Kernel:
    sm, dram = _mean(rows, "sm"), _mean(rows, "dram")
    counts = [row.launches for row in rows if row.launches is not None]
    return Kernel(
        name=rows[0].name,
        time=total_time(rows),
        share=total_time(rows) / whole,
        sm=sm,
        dram=dram,
        bound=None if sm is None or dram is None else "compute" if sm >= dram else "memory",
        launches=sum(counts) if len(counts) == len(rows) else None,
        profiled_launches=(
            None if profiled is None else sum((r.sm, r.dram) != (None, None) for r in profiled)
        ),
    )


def _time_source(profile: Profile) -> Source:
    source, *others = (kind for kind in _TIME_SOURCES if kind in profile.work)
    if others and (source == "joined" or others != ["ncu"]):
        raise AnalysisError(
            f"The files have times from both {_TIME_SOURCES[source]} and "
            f"{_TIME_SOURCES[others[0]]}, which would count each kernel twice. Pass one of them."
        )
    if source in ("nsys", "trace") and not others:
        raise AnalysisError(
            f"The files have only times, from {_TIME_SOURCES[source]}, and no measured kernel. "
            f"Add the CSV of Nsight Compute: {_PROFILE}"
        )
    return source


def _join(
    timed: list[list[KernelTime]], launches: list[KernelTime], notes: list[str]
) -> tuple[list[tuple[list[KernelTime], list[KernelTime]]], list[Unmatched]]:
    """Fill in each timed kernel's rows with ncu's means, and pair them with ncu's launches."""
    profiled = {rows[0].name: rows for rows in by_kernel(launches, summed=False)}
    claims, unmatched = match(profiled, [rows[0].name for rows in timed])
    joined = []
    for position, rows in enumerate(timed):
        own = [launch for name in claims.get(position, []) for launch in profiled[name]]
        sm, dram = _mean(own, "sm"), _mean(own, "dram")
        joined.append(([row._replace(sm=sm, dram=dram) for row in rows], own))
    if any(len(own) > 1 and any(launch.time is None for launch in own) for _, own in joined):
        notes.append(
            "Some launches have no duration. They are left out beside launches that have one, "
            f"and weigh the same where none has. Collect {TIME_METRIC} too."
        )
    return joined, unmatched


def _nothing_measured(profile: Profile, source: Source, unmatched: list[Unmatched]) -> str:
    counters = profile.work["joined" if source == "joined" else "ncu"]
    if not _measured(counters, "sm") and not _measured(counters, "dram"):
        cause = "No kernel has a measurement of SM or DRAM throughput."
        if source == "joined":
            return f"{cause} Fill the columns ncu_sm_pct_of_peak and ncu_dram_pct_of_peak."
        return f"{cause} Profile with: {_PROFILE}"
    if unmatched:
        first = unmatched[0]
        return (
            f"No measured kernel matched a timed one. {len(unmatched):,} did not match, such as "
            f"{first.name[:200]!r} ({first.reason}). Pass files of one workload, or ncu's alone."
        )
    return (
        "No measured kernel has a time above zero to weight it by. Add a source of kernel times, "
        f"or have ncu collect {TIME_METRIC}."
    )


def _utilization(profile: Profile) -> Utilization:
    source, notes = _time_source(profile), list(profile.notes)
    work = profile.work[source]
    if untimed := sum(row.time is None for row in work):
        notes.append(f"Rows with no time are left out, also of the coverage: {untimed:,} in all.")
    timed = by_kernel((row for row in work if row.time is not None), summed=source != "ncu")
    pairs, unmatched = [(rows, rows) for rows in timed], list[Unmatched]()
    if source in ("nsys", "trace"):
        pairs, unmatched = _join(timed, profile.work["ncu"], notes)
    # By row and not by kernel: a launch that ncu failed to measure covers none of its own time.
    rows = [row for group, _ in pairs for row in group if row.time]
    mfu, mbu, whole = _mean(rows, "sm"), _mean(rows, "dram"), total_time(rows)
    if mfu is None and mbu is None:
        raise AnalysisError(" ".join([_nothing_measured(profile, source, unmatched), *notes]))
    if mfu is None or mbu is None:
        figure, metric = ("MFU", "SM") if mfu is None else ("MBU", "DRAM")
        notes.append(f"There is no {figure}, since no kernel has its {metric} percent of peak.")
    if source == "ncu":
        notes.append("With ncu's own durations, kernels that it did not profile are not seen.")
    covered = [total_time(_measured(rows, metric)) / whole for metric in get_args(Metric)]
    kernels = (_kernel(group, None if source == "joined" else own, whole) for group, own in pairs)
    return Utilization(
        mfu=mfu,
        mbu=mbu,
        coverage=min(share for share in covered if share),
        mfu_coverage=covered[0],
        mbu_coverage=covered[1],
        method=(
            "SM and DRAM throughput against the peak, from hardware counters, weighted by kernel "
            f"time from {_TIME_SOURCES[source]}"
        ),
        kernels=tuple(sorted(kernels, key=lambda kernel: (-kernel.time, kernel.name))),
        unmatched=tuple(unmatched),
        notes=tuple(notes),
    )
