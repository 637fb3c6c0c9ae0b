"""The result of `steptally nsight`, as text."""

from __future__ import annotations

from collections.abc import Sequence

from steptally.analysis.kernels.names import parse
from steptally.analysis.kernels.result import Kernel, Utilization
from steptally.text import aligned, figure, percent, printable, wrapped

_NAME_WIDTH = 90
#: Where both throughputs are lower than this, Nsight Compute's own advice is to look at latency.
_LATENCY_BOUND = 0.6


def _percent(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    # So that only nothing reads as 0%, and only everything as 100%.
    return ">99.9%" if 0.999 < ratio < 1 else percent(ratio)


def _name(spelling: str) -> str:
    name = parse(spelling)
    short = name.key + "..." * name.partial if "<" in spelling else spelling
    text = printable(short if spelling.isprintable() else spelling)
    return text if len(text) <= _NAME_WIDTH else text[: _NAME_WIDTH - 3] + "..."


def _far_from_peaks(kernel: Kernel) -> bool:
    return kernel.bound is not None and max(kernel.sm or 0, kernel.dram or 0) < _LATENCY_BOUND


def _ranking(kernels: Sequence[Kernel]) -> list[str]:
    rows = [("time (ms)", "share", "SM", "DRAM", "bound", "kernel")]
    for kernel in kernels:
        shares = _percent(kernel.share), _percent(kernel.sm), _percent(kernel.dram)
        bound = (kernel.bound or "-") + "*" * _far_from_peaks(kernel)
        rows.append((figure(kernel.time * 1e3), *shares, bound, _name(kernel.name)))
    return aligned(rows, left=(4, 5), min_widths={1: 6, 2: 6, 3: 6, 4: 8})


def utilization_table(result: Utilization, top: int) -> str:
    shown, rest = result.kernels[:top], result.kernels[top:]
    unmeasured = [k for k in result.kernels if k.sm is None and k.dram is None]
    measured = f"{len(result.kernels) - len(unmeasured):,} of {len(result.kernels):,} kernels"
    covered = f"of kernel time, in {measured}"
    if result.mfu_coverage != result.mbu_coverage:
        covered += f" (MFU {_percent(result.mfu_coverage)}, MBU {_percent(result.mbu_coverage)})"
    totals = [
        ("MFU", _percent(result.mfu), "of peak SM throughput, which is not FLOPs"),
        ("MBU", _percent(result.mbu), "of peak DRAM throughput"),
        ("coverage", _percent(result.coverage), covered),
    ]
    lines = ["steptally: utilization while kernels run"]
    lines += [*aligned(totals, left=(0, 2), min_widths={1: 6}), "", *_ranking(shown)]
    if rest:
        share = _percent(sum(kernel.share for kernel in rest))
        lines.append(f"  and {len(rest):,} more, with {share} of the time; --top lists them")
    if any(map(_far_from_peaks, shown)):
        lines.append(f"  * under {_LATENCY_BOUND:.0%} of both peaks: latency may be the real limit")
    if result.unmatched:
        lines += ["", "  profiled, but not matched to a time:"]
        for kernel in result.unmatched:
            lines += [f"    {_name(kernel.name)}", f"      {kernel.reason}"]
    lines += ["", *wrapped(result.method, "  method: ")]
    lines += [line for note in result.notes for line in wrapped(note, "  note: ")]
    return "\n".join(lines)
