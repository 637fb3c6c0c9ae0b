"""A reader for each format of table, which finds a kernel's name, time and two percentages."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from steptally.analysis.errors import AnalysisError
from steptally.analysis.kernels.cells import Cell, Numbers, readings
from steptally.analysis.kernels.rows import Form, TableHeader, TableRow

TIME_METRIC = "gpu__time_duration.sum"
SM_METRIC = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
DRAM_METRIC = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"

# Every spelling, the preferred one first. "Memory Throughput" is none: it includes the caches.
_TIME = (TIME_METRIC, "duration", "gpu__time_duration.avg")
_SM = (SM_METRIC, "compute (sm) throughput", "compute (sm) [%]", "sm [%]", "sol sm")
_DRAM = (
    DRAM_METRIC,
    "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram throughput",
    "sol dram",
    "sol fb",
)
_METRICS = {*_TIME, *_SM, *_DRAM}
#: What `--print-metric-name label-name` writes.
_LABEL_AND_NAME = re.compile(r".* \((\w+__[\w.]+)\)")
_TOTAL_TIME = re.compile(r"total time\W*(\w*)\W*")
#: The label of a totals row that a user added in a spreadsheet. A kernel can be called `sum`.
_SUM_ROW = re.compile(r"(?:(?i:(?:grand )?totals?)|Sum|SUM):?")


class Entry(NamedTuple):
    """One launch, or the sum of a kernel's launches, with its numbers still as text."""

    name: str
    time: Cell | None
    sm: Cell | None = None
    dram: Cell | None = None
    launches: Cell | None = None
    share: Cell | None = None


def _metric(label: str, unit: str) -> str | None:
    """Normalize a metric's label. Returns None for a metric that we do not use."""
    label = label.casefold()
    if both := _LABEL_AND_NAME.fullmatch(label):
        label = both[1]
    # Some sections give a throughput in bytes per second, under the same label.
    return label if label in _TIME or (label in _METRICS and unit in ("%", "")) else None


def _keep(row: TableRow, column: int | None, unit: str, numbers: Numbers) -> Cell | None:
    row.check()
    return numbers.keep(row[column], unit, row.line)


def _launch(name: str, cells: dict[str, Cell | None]) -> Entry:
    def best(spellings: tuple[str, ...]) -> Cell | None:
        return next(filter(None, map(cells.get, spellings)), None)

    return Entry(name, best(_TIME), best(_SM), best(_DRAM))


def _long(header: TableHeader, rows: Iterable[TableRow], numbers: Numbers) -> Iterator[Entry]:
    """`ncu --csv`: a row for each metric of each launch."""
    name, label, unit, value = map(
        header.find, ("kernel name", "metric name", "metric unit", "metric value")
    )
    identity = [header.find("id"), header.find("process id"), name]
    place = [header.find("section name"), header.find("body item label")]
    launches: dict[tuple[tuple[str, ...], int], dict[str, Cell | None]] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    for row in rows:
        if (metric := _metric(row[label], row[unit])) is None:
            if row[unit]:
                numbers.notice(row[value])
            continue
        launch = tuple(row[column] for column in identity)
        # IDs restart in files that were pasted together, so a repeat belongs to another launch.
        occurrence = (*launch, *(row[column] for column in place), metric)
        seen[occurrence] += 1
        cells = launches.setdefault((launch, seen[occurrence]), {})
        cell = _keep(row, value, row[unit] if metric in _TIME else "%", numbers)
        cells[metric] = cells.get(metric) or cell
    return (_launch(launch[-1], cells) for (launch, _), cells in launches.items())


def _raw(header: TableHeader, rows: Iterable[TableRow], numbers: Numbers) -> Iterator[Entry]:
    """`ncu --csv --page raw`: a row of units, then a row for each launch."""
    name, launch_id = header.find("kernel name"), header.find("id")
    ours = [(n, label) for n, label in enumerate(header.columns) if _metric(label, "")]
    units = TableRow(header, [], 0, unclosed=False)
    for row in rows:
        if not row[name] and not row[launch_id]:
            units = units if units.cells else row
        elif row[name] and (launch_id is None or readings(row[launch_id])):
            row.check()
            cells = {
                metric: _keep(row, column, units[column] if metric in _TIME else "%", numbers)
                for column, label in ours
                if (metric := _metric(label, units[column]))
            }
            for text, unit in zip(row.cells, units.cells, strict=False):
                if unit:
                    numbers.notice(text)
            yield _launch(row[name], cells)


def _nsys(header: TableHeader, rows: Iterable[TableRow], numbers: Numbers) -> Iterator[Entry]:
    """`nsys stats`: a row for each kernel."""
    time = next(n for n, label in enumerate(header.columns) if label.startswith("total time"))
    titled = _TOTAL_TIME.fullmatch(header.columns[time])
    unit = (titled and titled[1]) or "ns"  # Old versions have only nanoseconds, and do not say so.
    name, category = header.find("name", "operation"), header.find("category")
    count, share = header.find("instances"), header.find("time (%)", "time(%)")
    for row in rows:
        if row[category] == "CUDA_API" or _SUM_ROW.fullmatch(row[name] or row[0]):
            continue
        if row[name]:
            for text in row.cells:
                numbers.notice(text)
            yield Entry(
                row[name],
                _keep(row, time, unit, numbers),
                launches=_keep(row, count, "", numbers),
                share=_keep(row, share, "%", numbers) if category is None else None,
            )
        elif readings(row[time]):
            raise AnalysisError(f"has a time but no name in line {row.line}. Export it again.")


def _joined(header: TableHeader, rows: Iterable[TableRow], numbers: Numbers) -> Iterator[Entry]:
    """A row for each kernel, with the figures of both tools."""
    time, sm, dram = map(
        header.find, ("nsys_time_ms", "ncu_sm_pct_of_peak", "ncu_dram_pct_of_peak")
    )
    name = header.find("kernel_name", "kernel name", "kernel", "name")
    for row in rows:
        if _SUM_ROW.fullmatch(row[name] or row[0]):
            continue
        # A lone cell of text is a remark, and not a kernel.
        if any(row.cells[1:]) or readings(row[time]):
            for text in row.cells:
                numbers.notice(text)
            yield Entry(
                row[name],
                _keep(row, time, "ms", numbers),
                _keep(row, sm, "%", numbers),
                _keep(row, dram, "%", numbers),
            )


READERS: dict[Form, Callable[[TableHeader, Iterable[TableRow], Numbers], Iterator[Entry]]] = {
    "long": _long,
    "raw": _raw,
    "nsys": _nsys,
    "joined": _joined,
}
