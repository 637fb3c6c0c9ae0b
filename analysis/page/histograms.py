"""A histogram of the durations of each phase."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from steptally import names
from steptally.analysis.page import palette
from steptally.analysis.page.markup import Section, caption, clipped, omission, plot, swatch, tag
from steptally.analysis.page.units import duration
from steptally.analysis.reports.digest import Digest
from steptally.analysis.reports.statistics import spread_of
from steptally.analysis.runs.columns import Column
from steptally.text import several

_BINS = 40
_OWN = 16
#: With a wider ratio of longest to shortest, even bins would put nearly all into the first.
_LOG_RATIO = 20


def histograms(
    digest: Digest, user_phases: Sequence[str], colours: palette.Palette
) -> Section | None:
    spans = _other_spans(digest, set(user_phases))
    # Spans and user phases each get half of the charts, and any that the other does not use.
    shown_spans = spans[: max(_OWN // 2, _OWN - len(user_phases))]
    shown_phases = user_phases[: _OWN - len(shown_spans)]
    cells = []
    charts: list[dict[str, Any]] = []
    for name, kind, colour, times in _samples(digest, shown_phases, shown_spans, colours):
        noun = "event" if kind else "step"
        times = times[np.isfinite(times)]
        if not len(ran := times[times > 0]) or (spread := spread_of(times)) is None:
            continue
        figures = f"mean {duration(spread.mean)} · median {duration(spread.median)}"
        count = several(len(times), noun)
        if len(ran) < len(times):
            count += f"; {len(times) - len(ran):,} at 0 are not drawn"
        cells.append(
            tag(
                "div",
                tag("h3", swatch(colour, clipped(name)), tag("small", kind)),
                tag("p", figures),
                tag("p", f"p95 {duration(spread.p95)} · longest {duration(ran.max())}"),
                plot(f"histogram-{len(charts)}"),
                tag("p", count),
            )
        )
        charts.append({"colour": colour, "noun": noun, **_binned(ran)})
    if not cells:
        return None
    more = len(spans) + len(user_phases) - len(shown_spans) - len(shown_phases)
    body = [
        caption(
            "Over the ordinary steps" + " of all ranks" * (len(digest.ranks) > 1) + ".",
            "Pauses, timers and phases outside steps are counted by event." if spans else None,
            "A dot stands for a bar too low to see.",
        ),
        tag("div", *cells, kind="histograms"),
        omission(f"Not drawn: {several(more, 'shorter phase')}. --csv has them all." * (more > 0)),
    ]
    return Section("histograms", "Spread of each phase", body, {"charts": charts})


def _other_spans(digest: Digest, in_steps: set[str]) -> list[tuple[str, str]]:
    """Return the name and kind of each span that is no phase of a step, the longest first."""
    totals: dict[tuple[str, str], float] = {}
    for spans in (process.spans for process in digest.processes):
        counts = np.bincount(spans.label, minlength=len(spans.labels)).tolist()
        for label, seconds, count in zip(spans.labels, spans.time_by_label(), counts, strict=True):
            if count and (label.kind != "phase" or names.user_phase(label.name) not in in_steps):
                totals[label.name, label.kind] = totals.get((label.name, label.kind), 0) + seconds
    return sorted(totals, key=lambda key: -totals[key])


def _samples(
    digest: Digest,
    user_phases: Sequence[str],
    spans: Sequence[tuple[str, str]],
    colours: palette.Palette,
) -> Iterator[tuple[str, str, str, Column]]:
    for phase in (None, *digest.standard_phases, *user_phases):
        times = np.concatenate([rank.times(phase) for rank in digest.ranks])
        if phase is None:
            yield "step", "", palette.STEP, times
        else:
            yield phase, "", colours.phase(phase), times
    for name, kind in spans:
        parts = []
        for each in (process.spans for process in digest.processes):
            wanted = np.array([(x.name, x.kind) == (name, kind) for x in each.labels], bool)
            parts.append(each.time[wanted[each.label]])
        yield name, kind, colours.span(name), np.concatenate(parts)


def _binned(times: Column) -> dict[str, Any]:
    low, high = float(times.min()), float(times.max())
    log = high > low * _LOG_RATIO
    if high - low < high * 1e-6:
        low, high = low * 0.9, high * 1.1
    edges = (np.geomspace if log else np.linspace)(low, high, _BINS + 1)
    return {"edges": edges, "counts": np.histogram(times, edges)[0], "log": log}
