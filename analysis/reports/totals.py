"""What only the whole record can tell: sums over ranks, the uses of the time, and the set-up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from steptally import names
from steptally.analysis.reports.digest import Process, Rank
from steptally.analysis.runs.columns import Column

_RATES = {names.SAMPLES: names.SAMPLES_PER_SECOND, names.TOKENS: names.TOKENS_PER_SECOND}

ORDINARY_STEPS = "ordinary steps"
#: A step with several flags counts under the first of these.
_FLAGGED = {
    names.WARMUP: "warm-up",
    names.COMPILE: "steps that compiled",
    names.PROFILE: "profiled steps",
    names.COUNTING: "steps that counted FLOPs",
}


def summed_throughput(summary: dict[str, Any], trainers: Sequence[Rank]) -> list[str]:
    """Put the sums over the ranks in place of one rank's estimate, and give the notes on them."""
    attempts: dict[int, list[Process]] = {}
    for process in (p for rank in trainers for p in rank.processes if len(p.steps)):
        attempts.setdefault(process.header.attempt, []).append(process)
    teams = [team for _, team in sorted(attempts.items())]
    if len(trainers) > 1:
        for total, rate in _RATES.items():
            if total in summary and (exact := _total(teams, total)) is not None:
                summary[total] = exact
            if rate in summary:
                summary[rate] = _rate(teams, total) or summary[rate]
    if names.SAMPLES in summary and any(len(team) < team[0].start.replicas for team in teams):
        return ["throughput is an estimate: the ranks that were read stand in for the others."]
    return []


def _weight(team: Sequence[Process]) -> float:
    """Of one rank in a sum. Ranks that split a model see the same data, and count once."""
    on_their_own = (team[0].header.setup or {}).get("replicas") == 1
    return 1.0 if on_their_own else team[0].start.replicas / len(team)


def _total(teams: Sequence[Sequence[Process]], count: str) -> int | None:
    """From the last attempt back, for as long as each leads up to the next one's start."""
    total, reached, first = 0.0, None, teams[-1][0]
    for team in reversed(teams):
        if reached is not None and reached not in team[0].steps.step:
            continue
        for steps in (process.steps for process in team):
            counts: Column = getattr(steps, count)
            total += (
                _weight(team) * (counts if reached is None else counts[steps.step <= reached]).sum()
            )
        first = team[0]
        reached = first.start.step
    earlier = getattr(first.start, count)
    return None if earlier is None or np.isnan(total) else earlier + round(total)


def _rate(teams: Sequence[Sequence[Process]], count: str) -> float | None:
    """Ranks run side by side, so their rates add up. Attempts weigh by their time."""
    done = spent = 0.0
    for team in teams:
        rates, times = [], []
        for steps in (process.steps for process in team):
            counts: Column = getattr(steps, count)
            known = steps.ordinary & ~np.isnan(counts)
            if (time := float(steps.time[known].sum())) > 0:
                rates.append(float(counts[known].sum()) / time)
                times.append(time)
        if times:
            seconds = sum(times) / len(times)
            done += _weight(team) * len(team) * sum(rates) / len(rates) * seconds
            spent += seconds
    return done / spent if spent else None


def wall_time(rank: Rank) -> dict[str, float]:
    parts: defaultdict[str, float] = defaultdict(float)
    for process in rank.processes:
        steps, spans = process.steps, process.spans
        parts[ORDINARY_STEPS] += float(steps.time[steps.ordinary].sum())
        left = ~steps.ordinary & ~np.isnan(steps.time)
        for flag in dict.fromkeys([*_FLAGGED, *steps.flags]):
            if (rows := steps.flags.get(flag)) is not None:
                parts[_FLAGGED.get(flag, f"{flag} steps")] += float(
                    steps.time[rows[left[rows]]].sum()
                )
                left[rows] = False
        totals = np.bincount(spans.label, spans.time, len(spans.labels))
        for label, seconds in zip(spans.labels, totals.tolist(), strict=True):
            if label.kind == "pause":
                parts[label.name] += seconds
        parts["steps taken again later"] += process.replaced_time
    whole = sum(process.length for process in rank.processes)
    if (rest := whole - sum(parts.values())) > 1e-9 * whole:
        parts["outside the loop"] += rest
    return dict(sorted(((k, v) for k, v in parts.items() if v > 0), key=lambda item: -item[1]))


def set_up(rank: Rank) -> dict[str, Any]:
    """Of the last attempt that took a step."""
    process = next((p for p in reversed(rank.processes) if len(p.steps)), rank.processes[-1])
    header, steps = process.header, process.steps
    with np.errstate(all="ignore"):  # a step may have no batch
        usual = {
            "batch_size": steps.samples / steps.batches,
            "tokens_per_batch": steps.tokens / steps.batches,
            "accumulation": steps.batches,
        }
    setup = {**(header.setup or {}), "steptally": header.steptally}
    for name, values in usual.items():
        if len(known := values[np.isfinite(values) & (values > 0)]):
            setup[name] = round(float(np.quantile(known, 0.5, method="higher")))
    setup |= {"processes": header.world_size, "data_parallel_size": process.start.replicas}
    return {name: value for name, value in setup.items() if value is not None}
